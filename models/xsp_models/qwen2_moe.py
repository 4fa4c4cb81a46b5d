"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, and MoE layers with a gated shared expert."""

from collections.abc import Callable
from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.linear import Linear
from xsp.nn.mlp import GatedMLP
from xsp.nn.model import Model
from xsp.nn.moe import GatedSharedExpert, SharedExpert
from xsp_models.common import decoder_with, read_attention, read_init, with_windows
from xsp_models.moe import DEBUG_EXPERTS, mlp_factory, read_dense_layers, read_routing


@debug_config(**DEBUG_EXPERTS, num_experts=4, shared_expert_intermediate_size=96)
def qwen2_moe(settings: HFConfig) -> Model:
    settings.set_defaults(intermediate_size=5632, moe_intermediate_size=1408, shared_expert_intermediate_size=5632)
    spec = replace(read_attention(settings, kv_heads=16), qkv_bias=settings.flag("qkv_bias", True))
    last, enabled = settings.number("max_window_layers", 28), settings.flag("use_sliding_window", False)
    layers = with_windows(settings, spec, lambda number: number % 2 == 1 or number >= last, enabled=enabled)
    routing = read_routing(settings, 60, 4, normalized=settings.flag("norm_topk_prob", False))
    mlp = mlp_factory(settings, routing, read_dense_layers(settings), gated_shared_expert(settings))
    return decoder_with(settings, layers, mlp)


def gated_shared_expert(settings: HFConfig) -> Callable[[str], SharedExpert]:
    """Return a function from the name of an MoE layer to its shared expert."""
    width, inner = settings.size("hidden_size"), settings.size("shared_expert_intermediate_size")
    initial = read_init(settings)
    return lambda name: GatedSharedExpert(
        GatedMLP(f"{name}.shared_expert", width, inner, initial),
        Linear(f"{name}.shared_expert_gate", width, 1, initial),
    )
