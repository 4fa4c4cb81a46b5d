"""An example model family: IBM's Granite, a Llama that scales its embeddings, scores, residual branches and logits.

This file has no parallel or framework-specific code. The model trains on every backend, with sequence, tensor and
pipeline parallelism, and with LoRA.
"""

from dataclasses import replace

from xsp.api.ops import Tensor
from xsp.comm.mesh import MeshShard
from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import Sublayer
from xsp.nn.mlp import GatedMLP
from xsp.nn.model import BlockContext, Model
from xsp.nn.parameter import Layer, Weights
from xsp.nn.self_attention import SelfAttention
from xsp_models.common import build_decoder, read_attention, read_init


class Scaled(Layer):
    """A sublayer whose output is multiplied by a constant. xsp finds its parameters through this layer's attributes."""

    def __init__(self, sublayer: Sublayer, factor: float) -> None:
        self.sublayer, self.factor = sublayer, factor

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> Tensor:
        return self.sublayer(weights, x_TC, shard, memo) * self.factor


@debug_config(attention_multiplier=0.1, residual_multiplier=0.5)
def granite(settings: HFConfig) -> Model:
    width, inner, initial = settings.size("hidden_size"), settings.size("intermediate_size"), read_init(settings)
    spec = replace(read_attention(settings), scale=settings.number("attention_multiplier", 1))
    residual = settings.number("residual_multiplier", 1)

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        # These are the checkpoint's own names, so loading and exporting need no name mapping.
        attention = SelfAttention(f"{name}.self_attn", width, spec, initial)
        return Scaled(attention, residual), Scaled(GatedMLP(f"{name}.mlp", width, inner, initial), residual)

    embedding, logits = settings.number("embedding_multiplier", 1), settings.above("logits_scaling", 0, 1)
    return build_decoder(settings, sublayers, embedding_scale=embedding, logit_scale=1 / logits)
