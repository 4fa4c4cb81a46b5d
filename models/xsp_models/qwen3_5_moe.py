"""Qwen3.5-MoE and Qwen3-Next: Qwen3.5's hybrid attention, and MoE layers with a gated shared expert."""

from typing import Any

from xsp.families import DEBUG_SIZES, debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.delta_net import GroupedDeltaNet
from xsp.nn.experts import Stacking
from xsp.nn.model import Model
from xsp_models.common import MLPFactory
from xsp_models.moe import DEBUG_EXPERTS, mlp_factory, read_dense_layers, read_routing
from xsp_models.qwen2_moe import gated_shared_expert
from xsp_models.qwen3_5 import DEBUG_HYBRID, SLOW_DECAY, multimodal_hybrid, text_hybrid

_DEBUG: dict[str, Any] = DEBUG_HYBRID | DEBUG_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_DEFAULTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


@debug_config(init=SLOW_DECAY, text_config=DEBUG_SIZES | _DEBUG, head_dim=None)
def qwen3_5_moe(settings: HFConfig) -> Model:
    return multimodal_hybrid(settings, "Qwen3_5Moe", _stacked_mlps)


@debug_config(init=SLOW_DECAY, parallel={"zero": 3}, **_DEBUG)
def qwen3_5_moe_text(settings: HFConfig) -> Model:
    return text_hybrid(settings, _stacked_mlps(settings))


@debug_config(init=SLOW_DECAY, parallel={"tp": 2}, **_DEBUG)
def qwen3_next(settings: HFConfig) -> Model:
    settings.set_defaults(**_DEFAULTS, intermediate_size=5632)
    routing = read_routing(settings, 512, 10, normalized=settings.flag("norm_topk_prob", True))
    mlp = mlp_factory(settings, routing, read_dense_layers(settings), gated_shared_expert(settings))
    return text_hybrid(settings, mlp, GroupedDeltaNet)


def _stacked_mlps(settings: HFConfig) -> MLPFactory:
    settings.set_defaults(**_DEFAULTS)
    settings.only("norm_topk_prob", True)
    settings.only("mlp_only_layers", [])
    settings.only("decoder_sparse_step", 1)
    routing = read_routing(settings, 256, 8)
    return mlp_factory(settings, routing, lambda number: False, gated_shared_expert(settings), stacking=Stacking())
