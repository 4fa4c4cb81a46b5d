"""gpt-oss: attention sinks, a sliding window in every second layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import ROPE_SECTIONS, HFConfig
from xsp.nn.activation import clamped_swiglu
from xsp.nn.blocks import Sublayer
from xsp.nn.experts import DOWN, GATE_UP, Experts, Stacking
from xsp.nn.init import NormalInit
from xsp.nn.model import Model
from xsp.nn.moe import MixtureOfExperts
from xsp.nn.router import Router
from xsp.nn.self_attention import SelfAttention, attention_sinks
from xsp_models.common import build_decoder, read_attention, read_init, with_windows
from xsp_models.moe import read_routing

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_STACKING = Stacking(transposed=(GATE_UP, DOWN), interleaved=True)


@debug_config(
    init={"sinks": NormalInit(2.0, 1.0)},
    num_local_experts=4,
    num_experts_per_tok=4,
    intermediate_size=64,
    sliding_window=24,
)
def gpt_oss(settings: HFConfig) -> Model:
    settings.set_defaults(rms_norm_eps=1e-5, sliding_window=128, rope_parameters=_YARN)
    if any(map(settings.is_overridden, ROPE_SECTIONS)) and not settings.get("rope_scaling"):
        raise settings.refuse("rope_scaling", "transformers would then use YaRN. Set it to {rope_type: default}")
    if settings.is_overridden("experts_per_token"):
        raise settings.refuse("experts_per_token", "transformers ignores it. Override num_experts_per_tok")
    quantization = settings.values.get("quantization_config")
    if isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4":
        settings.get("quantization_config")  # The experts are dequantized as they are read.
    width, inner, initial = settings.size("hidden_size"), settings.size("intermediate_size"), read_init(settings)
    spec, bias = (
        read_attention(settings, kv_heads=8, dim=64, default_theta=150_000.0),
        settings.flag("attention_bias", True),
    )
    layers = with_windows(settings, replace(spec, qkv_bias=bias, out_bias=bias), lambda number: number % 2 == 1)
    # A softmax of the top-k logits equals the normalized top-k of the softmax.
    routing = read_routing(settings, 128, 4)
    activation = clamped_swiglu(settings.above("swiglu_alpha", 0, 1.702), settings.above("swiglu_limit", 0, 7.0))

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        sinks = attention_sinks(f"{name}.self_attn", spec, initial)
        router = Router(f"{name}.mlp.router", width, routing, initial, bias=True)
        experts = Experts(
            f"{name}.mlp.experts",
            routing.experts,
            width,
            inner,
            initial,
            activation=activation,
            bias=True,
            stacking=_STACKING,
        )
        attention = SelfAttention(f"{name}.self_attn", width, layers[number], initial, sinks=sinks)
        return attention, MixtureOfExperts(f"{name}.mlp", router, experts)

    return build_decoder(settings, sublayers)
