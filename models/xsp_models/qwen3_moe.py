"""Qwen3-MoE: Qwen3's attention, and MoE layers with softmax top-k routing."""

from dataclasses import replace
from typing import Any

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.model import Model
from xsp_models.common import decoder_with
from xsp_models.moe import DEBUG_EXPERTS, mlp_factory, read_dense_layers, read_routing
from xsp_models.qwen import qwen3_attention


@debug_config(**DEBUG_EXPERTS, num_experts=4)
def qwen3_moe(settings: HFConfig) -> Model:
    settings.set_defaults(intermediate_size=6144, moe_intermediate_size=768)
    window = settings.optional_size("sliding_window", 4096)
    spec = qwen3_attention(settings, kv_heads=4)
    spec = replace(spec, window=window if settings.flag("use_sliding_window", False) else None)
    routing = read_routing(settings, 128, 8, normalized=settings.flag("norm_topk_prob", False))
    mlp = mlp_factory(settings, routing, read_dense_layers(settings), lambda name: None)

    def export_config(config: dict[str, Any]) -> dict[str, Any]:
        config.pop("num_local_experts", None)  # transformers 4 would ignore this name, and build 128 experts.
        return config | {"num_experts": routing.experts}

    model = decoder_with(settings, [spec] * settings.size("num_hidden_layers"), mlp)
    return replace(model, export_config=export_config)
