"""DeepSeek-V3 and Kimi K2: multi-head latent attention (MLA), and MoE with grouped sigmoid top-k routing."""

from dataclasses import replace
from typing import Any

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.config.rope import read_rope
from xsp.nn.blocks import Sublayer
from xsp.nn.latent_attention import LatentAttention, LatentSpec
from xsp.nn.model import Model
from xsp.nn.rotary import Rotary
from xsp.nn.router import RoutingSpec
from xsp_models.common import MLPFactory, build_decoder, read_init
from xsp_models.moe import DEBUG_EXPERTS, deepseek_mlps, read_grouped_routing, without_mtp

DEBUG_LATENT: dict[str, Any] = DEBUG_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}


@debug_config(**DEBUG_LATENT)
def deepseek_v3(settings: HFConfig) -> Model:
    settings.set_defaults(first_k_dense_replace=3, moe_intermediate_size=2048, n_routed_experts=256)
    settings.set_defaults(num_experts_per_tok=8, n_group=8, topk_group=4, routed_scaling_factor=2.5)
    return replace(
        latent_decoder(settings, deepseek_mlps(settings, sigmoid_routing(settings))), export_config=without_mtp
    )


@debug_config(**DEBUG_LATENT)
def kimi_k2(settings: HFConfig) -> Model:
    # transformers knows this architecture only under DeepSeek-V3's name.
    return replace(
        deepseek_v3(settings), export_config=lambda config: without_mtp(config) | {"model_type": "deepseek_v3"}
    )


def sigmoid_routing(settings: HFConfig) -> RoutingSpec:
    settings.only("scoring_func", "sigmoid")
    settings.only("topk_method", "noaux_tc")
    return read_grouped_routing(settings, sigmoid=True)


def latent_decoder(settings: HFConfig, mlp: MLPFactory) -> Model:
    """Build a decoder with MLA in every layer."""
    settings.get("auto_map")  # The remote code computes the same as the class in transformers.
    width, initial, spec = settings.size("hidden_size"), read_init(settings), _read_attention(settings)

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        return LatentAttention(f"{name}.self_attn", width, spec, initial), mlp(name, number)

    return build_decoder(settings, sublayers)


def _read_attention(settings: HFConfig) -> LatentSpec:
    heads, nope_dim = settings.size("num_attention_heads"), settings.size("qk_nope_head_dim", 128)
    if (rope_dim := settings.size("qk_rope_head_dim", 64)) % 2:
        raise settings.refuse("qk_rope_head_dim", "it must be even, because RoPE rotates pairs")
    settings.only("num_key_value_heads", heads)
    if settings.get("head_dim", rope_dim) != rope_dim:
        raise settings.refuse("head_dim", f"in this family it must equal qk_rope_head_dim, which is {rope_dim}")
    rope = read_rope(settings, rope_dim)
    return LatentSpec(
        heads,
        nope_dim,
        rope_dim,
        value_dim=settings.size("v_head_dim", 128),
        q_lora_rank=settings.optional_size("q_lora_rank", 1536),
        kv_rank=settings.size("kv_lora_rank", 512),
        rotary=Rotary(rope.frequencies, rope.scale, settings.flag("rope_interleave", True), rope.for_length),
        scale=(nope_dim + rope_dim) ** -0.5 * rope.all_dim_scale**2,
        bias=settings.flag("attention_bias", False),
    )
