"""Gemma 3's text model: sliding windows in five of six layers, GeGLU, and a norm before and after each sublayer."""

from dataclasses import replace
from typing import Any

from xsp.families import DEBUG_SIZES, debug_config
from xsp.hub.config.hf_config import FULL, SLIDING, HFConfig
from xsp.nn.activation import GEGLU
from xsp.nn.blocks import NormPlaces
from xsp.nn.model import Model
from xsp_models.common import decoder_with, dense_mlps, read_eps
from xsp_models.layer_rope import read_layers
from xsp_models.multimodal import LANGUAGE_MODEL, text_model

_NORMS = NormPlaces(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
_VISION = ("vision_tower.", "multi_modal_projector.")
_MODULES = {
    "language_model.model.": f"{LANGUAGE_MODEL}.",
    "language_model.lm_head.": "lm_head.",
    **{prefix: f"model.{prefix}" for prefix in _VISION},
}
# The published configs omit every value that equals transformers' default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_DEBUG: dict[str, Any] = {"sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 48}


@debug_config(text_config=DEBUG_SIZES | _DEBUG, head_dim=None)
def gemma3(settings: HFConfig) -> Model:
    def build(text: HFConfig, tied: bool) -> Model:
        model = _decoder(text, root="language_model.model", head_name="language_model.lm_head", tied=tied)
        return replace(model, module_prefixes=_MODULES)

    return text_model(settings, build, ["Gemma3ForConditionalGeneration"], _VISION, tied=True)


@debug_config(**_DEBUG)
def gemma3_text(settings: HFConfig) -> Model:
    return _decoder(settings)


def _decoder(settings: HFConfig, **options: Any) -> Model:
    settings.set_defaults(**_DEFAULTS)
    for key in ("hidden_activation", "hidden_act"):
        settings.only(key, "gelu_pytorch_tanh")
    pattern, bias = settings.size("sliding_window_pattern", 6), settings.flag("attention_bias", False)
    thetas = {FULL: 1e6, SLIDING: settings.above("rope_local_base_freq", 1, 1e4)}
    eps, scale = read_eps(settings), settings.above("query_pre_attn_scalar", 0, 256) ** -0.5
    layers = [
        replace(spec, qkv_bias=bias, out_bias=bias, qk_norm_eps=eps, centred_norms=True, scale=scale)
        for spec in read_layers(settings, lambda number: (number + 1) % pattern == 0, thetas, kv_heads=4, dim=256)
    ]
    options |= {"centred": True, "norms": _NORMS, "embedding_scale": settings.size("hidden_size") ** 0.5}
    model = decoder_with(settings, layers, dense_mlps(settings, activation=GEGLU), **options)
    return replace(model, tied_by_default=True)
