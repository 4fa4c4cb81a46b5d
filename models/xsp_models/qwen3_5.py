"""Qwen3.5's text model: Gated DeltaNet (linear attention) layers, with gated full attention every few layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xsp.families import DEBUG_SIZES, debug_config
from xsp.hub.config.hf_config import FULL, HFConfig
from xsp.nn.blocks import Sublayer
from xsp.nn.delta_net import DeltaSpec, GatedDeltaNet
from xsp.nn.init import NormalInit
from xsp.nn.model import Model
from xsp.nn.self_attention import SelfAttention
from xsp_models.common import (
    MLPFactory,
    build_decoder,
    dense_mlps,
    read_eps,
    read_init,
    read_layer_types,
    with_passthrough,
)
from xsp_models.multimodal import LANGUAGE_MODEL, text_model
from xsp_models.qwen import qwen3_attention

DEBUG_HYBRID: dict[str, Any] = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
# With the usual decay, the state fades within a few tokens, so a state lost between shards would hardly show.
SLOW_DECAY = {"A_log": NormalInit(-4.0, 0.3)}
_UNTRAINED = ("model.visual.", "mtp.")


@debug_config(
    init=SLOW_DECAY, parallel={"pp": 2}, text_config=DEBUG_SIZES | DEBUG_HYBRID, tie_word_embeddings=True, head_dim=None
)
def qwen3_5(settings: HFConfig) -> Model:
    return multimodal_hybrid(settings, "Qwen3_5", dense_mlps)


@debug_config(init=SLOW_DECAY, parallel={"zero": 3}, **DEBUG_HYBRID)
def qwen3_5_text(settings: HFConfig) -> Model:
    return text_hybrid(settings, dense_mlps(settings))


def multimodal_hybrid(settings: HFConfig, architecture: str, mlps: Callable[[HFConfig], MLPFactory]) -> Model:
    def build(text: HFConfig, tied: bool) -> Model:
        return _decoder(text, mlps(text), GatedDeltaNet, root=LANGUAGE_MODEL, tied=tied)

    classes = f"{architecture}ForConditionalGeneration", f"{architecture}ForCausalLM"
    return text_model(settings, build, classes, _UNTRAINED)


def text_hybrid(settings: HFConfig, mlp: MLPFactory, linear: type[GatedDeltaNet] = GatedDeltaNet) -> Model:
    model = with_passthrough(_decoder(settings, mlp, linear), *_UNTRAINED)
    # transformers saves a text model with the names that it was loaded from, which may be the multimodal ones.
    return replace(model, aliases={f"{LANGUAGE_MODEL}.": "model."})


def _decoder(settings: HFConfig, mlp: MLPFactory, linear: type[GatedDeltaNet], **options: Any) -> Model:
    settings.only("attn_output_gate", True)
    width, initial, delta = settings.size("hidden_size"), read_init(settings), _read_delta(settings)
    interval = settings.size("full_attention_interval", 4)
    kinds = read_layer_types(settings, lambda number: (number + 1) % interval == 0, ("linear_attention", FULL))
    spec = qwen3_attention(settings, kv_heads=4, dim=256, partial=0.25, mrope=True)
    spec = replace(spec, centred_norms=True, gated=True)

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        if kinds[number] == FULL:
            return SelfAttention(f"{name}.self_attn", width, spec, initial), mlp(name, number)
        return linear(f"{name}.linear_attn", width, delta, initial), mlp(name, number)

    return build_decoder(settings, sublayers, centred=True, **options)


def _read_delta(settings: HFConfig) -> DeltaSpec:
    keys, values = settings.size("linear_num_key_heads", 16), settings.size("linear_num_value_heads", 32)
    if values % keys:
        raise settings.refuse("linear_num_key_heads", f"{values} value heads are not divisible by {keys} key heads")
    dims = settings.size("linear_key_head_dim", 128), settings.size("linear_value_head_dim", 128)
    return DeltaSpec(keys, values, *dims, settings.size("linear_conv_kernel_dim", 4), read_eps(settings))
