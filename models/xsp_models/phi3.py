"""Phi-3 and Phi-4: Llama's layers with fused projections, and optionally LongRoPE and partial RoPE."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import Sublayer
from xsp.nn.model import Model
from xsp.nn.self_attention import SelfAttention
from xsp_models.common import build_decoder, dense_mlps, read_attention, read_init

_OLD_NAMES = {"su": "longrope", "yarn": "longrope"}
"""The first Phi-3 configs had these names for LongRoPE."""


@debug_config(
    original_max_position_embeddings=64,
    max_position_embeddings=256,
    rope_scaling={"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [1 + n / 8 for n in range(32)]},
)
def phi3(settings: HFConfig) -> Model:
    settings.set_defaults(rms_norm_eps=1e-5, pad_token_id=32000)
    settings.set_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096)
    settings.get("auto_map")  # The remote code computes the same as the class in transformers.
    width, initial = settings.size("hidden_size"), read_init(settings)
    spec = read_attention(settings, partial=1.0, aliases=_OLD_NAMES)
    spec, mlp = (
        replace(spec, window=settings.optional_size("sliding_window")),
        dense_mlps(settings, fused="gate_up_proj"),
    )

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        return SelfAttention(f"{name}.self_attn", width, spec, initial, fused="qkv_proj"), mlp(name, number)

    return build_decoder(settings, sublayers)
