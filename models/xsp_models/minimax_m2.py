"""MiniMax-M2: Mixtral's layout with sigmoid routing, partial RoPE, and Q and K norms over all heads together."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import Sublayer
from xsp.nn.model import Model
from xsp.nn.self_attention import ProjectionNorm, SelfAttention
from xsp_models.common import build_decoder, read_attention, read_eps, read_init
from xsp_models.mixtral import mixtral_mlps, with_mixtral_names
from xsp_models.moe import read_routing

# The published config states these for its remote code. transformers always uses these values.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_beta": 1,
}


@debug_config(parallel={"tp": 2}, num_local_experts=4, num_experts_per_tok=4, intermediate_size=64, rotary_dim=32)
def minimax_m2(settings: HFConfig) -> Model:
    settings.get("auto_map")  # The remote code computes the same as the class in transformers.
    for key, value in _FIXED.items():
        settings.only(key, value)
    if settings.get("attn_type_list") not in (None, [1] * settings.size("num_hidden_layers")):
        raise settings.refuse("attn_type_list", "it must be 1, which is full attention, for each layer")
    width, initial, dim = settings.size("hidden_size"), read_init(settings), settings.size("head_dim", 128)
    partial = settings.size("rotary_dim", dim) / dim
    spec = read_attention(settings, kv_heads=8, dim=dim, default_theta=5e6, partial=partial)
    mlp = mixtral_mlps(settings, replace(read_routing(settings, 256, 8), sigmoid=True))

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        norm = ProjectionNorm(f"{name}.self_attn", spec, read_eps(settings))
        return SelfAttention(f"{name}.self_attn", width, spec, initial, projection_norm=norm), mlp(name, number)

    return with_mixtral_names(build_decoder(settings, sublayers))
