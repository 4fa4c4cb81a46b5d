"""Mixtral: Mistral's attention, and an MoE layer with softmax top-k routing in place of every MLP."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import Sublayer
from xsp.nn.experts import Experts
from xsp.nn.model import Model
from xsp.nn.moe import MixtureOfExperts
from xsp.nn.router import Router, RoutingSpec
from xsp_models.common import MLPFactory, decoder_with, read_attention, read_init
from xsp_models.moe import read_routing

_MOE = "block_sparse_moe"


@debug_config(num_local_experts=4, num_experts_per_tok=4, intermediate_size=64, sliding_window=24)
def mixtral(settings: HFConfig) -> Model:
    settings.set_defaults(rms_norm_eps=1e-5)
    spec = read_attention(settings, kv_heads=8, default_theta=1e6)
    layers = [replace(spec, window=settings.optional_size("sliding_window"))] * settings.size("num_hidden_layers")
    return with_mixtral_names(decoder_with(settings, layers, mixtral_mlps(settings, read_routing(settings, 8, 2))))


def mixtral_mlps(settings: HFConfig, routing: RoutingSpec) -> MLPFactory:
    """Return a factory of MoE layers with the tensor names of Mixtral's checkpoints."""
    width, inner, initial = settings.size("hidden_size"), settings.size("intermediate_size"), read_init(settings)

    def mlp(layer: str, number: int) -> Sublayer:
        name = f"{layer}.{_MOE}"
        router = Router(f"{name}.gate", width, routing, initial, expert_bias=f"{name}.e_score_correction_bias")
        experts = Experts(f"{name}.experts", routing.experts, width, inner, initial, projections=("w1", "w3", "w2"))
        return MixtureOfExperts(name, router, experts)

    return mlp


def with_mixtral_names(model: Model) -> Model:
    """Declare that transformers 5 calls the MoE layers `mlp`."""
    return replace(model, module_prefixes={f"{layer.name}.{_MOE}.": f"{layer.name}.mlp." for layer in model.layers})
