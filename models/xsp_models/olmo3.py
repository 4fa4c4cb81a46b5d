"""OLMo 3: norms after the sublayers only, a norm over all query heads and all key heads, and sliding windows."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import FULL, SLIDING, HFConfig
from xsp.nn.blocks import NormPlaces, Sublayer
from xsp.nn.model import Model
from xsp.nn.self_attention import ProjectionNorm, SelfAttention
from xsp_models.common import build_decoder, dense_mlps, read_eps, read_init
from xsp_models.layer_rope import read_layers

_NORMS = NormPlaces(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
_THETA = 500_000.0


@debug_config(parallel={"tp": 2}, sliding_window=24, layer_types=[SLIDING, FULL])
def olmo3(settings: HFConfig) -> Model:
    settings.set_defaults(rms_norm_eps=1e-5, pad_token_id=1)
    layers = read_layers(settings, lambda number: (number + 1) % 4 == 0, dict.fromkeys((FULL, SLIDING), _THETA))
    if settings.get("rope_theta", _THETA) != _THETA and not settings.get("rope_parameters", {}).get(SLIDING):
        raise settings.refuse(
            "rope_theta",
            "transformers 4 applies it to every layer, and transformers 5 only to full attention. Say which you mean "
            f"with model.overrides.rope_parameters={{{SLIDING}: {{rope_theta: ...}}}}",
        )
    width, initial, mlp = settings.size("hidden_size"), read_init(settings), dense_mlps(settings)
    bias = settings.flag("attention_bias", False)

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        spec = replace(layers[number], qkv_bias=bias, out_bias=bias)
        norm = ProjectionNorm(f"{name}.self_attn", spec, read_eps(settings))
        return SelfAttention(f"{name}.self_attn", width, spec, initial, projection_norm=norm), mlp(name, number)

    return build_decoder(settings, sublayers, norms=_NORMS)
