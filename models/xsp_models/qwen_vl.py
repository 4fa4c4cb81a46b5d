"""The text models of Qwen2.5-VL and Qwen3-VL. On text, their M-RoPE is ordinary RoPE."""

from dataclasses import replace
from typing import Any

from xsp.families import DEBUG_SIZES, debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.experts import DOWN, GATE_UP, Stacking
from xsp.nn.model import Model
from xsp_models.common import decoder_with, dense_decoder
from xsp_models.moe import DEBUG_EXPERTS, mlp_factory, read_dense_layers, read_routing
from xsp_models.multimodal import LANGUAGE_MODEL, text_model
from xsp_models.qwen import qwen2_attention, qwen3_attention, qwen_layers

_QWEN2_5_MODULES = {
    **{f"model.{part}.": f"{LANGUAGE_MODEL}.{part}." for part in ("embed_tokens", "layers", "norm")},
    "visual.": "model.visual.",
}
_QWEN3_ROPE: dict[str, Any] = {"default_theta": 500_000.0, "mrope": True}


@debug_config(rope_scaling={"type": "mrope", "mrope_section": [8, 12, 12]})
def qwen2_5_vl(settings: HFConfig) -> Model:
    def build(text: HFConfig, tied: bool) -> Model:
        text.set_defaults(num_key_value_heads=8, rms_norm_eps=1e-5, max_window_layers=80)
        spec = qwen2_attention(text, default_theta=1e6, mrope=True)
        return replace(dense_decoder(text, qwen_layers(text, spec), tied=tied), module_prefixes=_QWEN2_5_MODULES)

    return text_model(settings, build, ["Qwen2_5_VLForConditionalGeneration"], ["visual."], flat=True)


@debug_config(text_config=DEBUG_SIZES, head_dim=None)
def qwen3_vl(settings: HFConfig) -> Model:
    def build(text: HFConfig, tied: bool) -> Model:
        layers = [qwen3_attention(text, kv_heads=32, dim=128, **_QWEN3_ROPE)] * text.size("num_hidden_layers")
        return dense_decoder(text, layers, root=LANGUAGE_MODEL, tied=tied)

    return text_model(settings, build, ["Qwen3VLForConditionalGeneration"], ["model.visual."])


@debug_config(text_config=DEBUG_SIZES | DEBUG_EXPERTS | {"num_experts": 4}, head_dim=None)
def qwen3_vl_moe(settings: HFConfig) -> Model:
    def build(text: HFConfig, tied: bool) -> Model:
        text.set_defaults(intermediate_size=5632, moe_intermediate_size=1408)
        text.only("norm_topk_prob", True)
        width, inner = text.size("hidden_size"), text.size("moe_intermediate_size")
        # transformers recognizes the published, transposed stacks by their shape, so it never transposes a square one.
        stacking = Stacking(tuple(name for name, size in ((GATE_UP, 2 * inner), (DOWN, inner)) if size != width))
        routing = read_routing(text, 60, 4)
        mlp = mlp_factory(text, routing, read_dense_layers(text), lambda name: None, stacking=stacking)
        layers = [qwen3_attention(text, kv_heads=16, **_QWEN3_ROPE)] * text.size("num_hidden_layers")
        return decoder_with(text, layers, mlp, root=LANGUAGE_MODEL, tied=tied)

    return text_model(settings, build, ["Qwen3VLMoeForConditionalGeneration"], ["model.visual."])
