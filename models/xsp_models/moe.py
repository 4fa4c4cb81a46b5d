"""Readers of the config keys that MoE families have in common."""

from collections.abc import Callable
from typing import Any

from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import Sublayer
from xsp.nn.experts import Experts
from xsp.nn.mlp import GatedMLP
from xsp.nn.moe import MixtureOfExperts, SharedExpert
from xsp.nn.router import Router, RoutingSpec
from xsp_models.common import MLPFactory, read_init

# Every token is routed to every expert, because in 16 bits two machines would not select the same top-k.
DEBUG_EXPERTS: dict[str, Any] = {"moe_intermediate_size": 64, "num_experts_per_tok": 4}


def read_routing(settings: HFConfig, experts: int, top_k: int, **options: Any) -> RoutingSpec:
    """Read top-k routing without groups. `experts` and `top_k` are the family's defaults."""
    # transformers treats these two keys as one. Published configs have either.
    experts = settings.size("num_experts", settings.size("num_local_experts", experts))
    if settings.size("num_local_experts", experts) != experts:
        raise settings.refuse("num_local_experts", f"it is another name for num_experts, which is {experts}")
    if (top_k := settings.size("num_experts_per_tok", top_k)) > experts:
        raise settings.refuse("num_experts_per_tok", f"it cannot exceed the number of experts, which is {experts}")
    return RoutingSpec(experts, top_k, **options)


def read_grouped_routing(settings: HFConfig, *, sigmoid: bool, grouped: bool = True) -> RoutingSpec:
    """Read DeepSeek's group-limited routing. The family sets the defaults of its keys."""
    experts, top_k = settings.size("n_routed_experts"), settings.size("num_experts_per_tok")
    for synonym in ("num_experts", "num_local_experts"):
        if settings.get(synonym, experts) != experts:
            raise settings.refuse(synonym, f"it is another name for n_routed_experts, which is {experts}")
    groups, topk_groups = (settings.size("n_group"), settings.size("topk_group")) if grouped else (1, 1)
    if experts % groups or experts < 2 * groups:
        raise settings.refuse("n_group", f"{experts} experts cannot form {groups} equal groups of two or more")
    if topk_groups > groups:
        raise settings.refuse("topk_group", f"it cannot exceed n_group, which is {groups}")
    if top_k > (limit := topk_groups * experts // groups):
        raise settings.refuse("num_experts_per_tok", f"it cannot exceed the {limit} experts in the selected groups")
    normalized, scale = settings.flag("norm_topk_prob", sigmoid), settings.number("routed_scaling_factor")
    return RoutingSpec(experts, top_k, sigmoid, groups, topk_groups, normalized, scale)


def mlp_factory(
    settings: HFConfig,
    routing: RoutingSpec,
    is_dense: Callable[[int], bool],
    shared: Callable[[str], SharedExpert | None],
    router: type[Router] = Router,
    **experts: Any,
) -> MLPFactory:
    """Return a factory of MoE layers, and of dense MLPs where `is_dense(number)`.

    `shared(name)` returns the shared expert of the MoE layer `name`, and `experts` go to `Experts`.
    """
    width, inner, initial = settings.size("hidden_size"), settings.size("moe_intermediate_size"), read_init(settings)

    def mlp(layer: str, number: int) -> Sublayer:
        name = f"{layer}.mlp"
        if is_dense(number):
            return GatedMLP(name, width, settings.size("intermediate_size"), initial)
        routed = Experts(f"{name}.experts", routing.experts, width, inner, initial, **experts)
        return MixtureOfExperts(name, router(f"{name}.gate", width, routing, initial), routed, shared(name))

    return mlp


def deepseek_mlps(
    settings: HFConfig,
    routing: RoutingSpec,
    is_dense: Callable[[int], bool] | None = None,
    router: type[Router] = Router,
) -> MLPFactory:
    """Return a factory of DeepSeek's MLPs: `first_k_dense_replace` dense ones, then MoE with shared experts."""
    settings.only("moe_layer_freq", 1)
    width, dense_layers = settings.size("hidden_size"), settings.count("first_k_dense_replace", 0)
    inner = settings.count("n_shared_experts", 1) * settings.size("moe_intermediate_size")

    def shared(name: str) -> SharedExpert | None:
        return GatedMLP(f"{name}.shared_experts", width, inner, read_init(settings)) if inner else None

    return mlp_factory(settings, routing, is_dense or (lambda number: number < dense_layers), shared, router)


def read_dense_layers(settings: HFConfig) -> Callable[[int], bool]:
    """Read which layers of a Qwen MoE model have a dense MLP."""
    listed, step = settings.get("mlp_only_layers", []), settings.size("decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(number) is not int for number in listed):
        raise settings.refuse("mlp_only_layers", "it must be a list of layer numbers")
    return lambda number: number in listed or (number + 1) % step != 0


def without_mtp(config: dict[str, Any]) -> dict[str, Any]:
    """Declare that an export has no multi-token-prediction (MTP) layer.

    That layer contains copies of the embedding and the LM head, which are out of date after training.
    """
    config.pop("num_mtp_layers", None)  # transformers accepts this as another name for the key below.
    return config | {"num_nextn_predict_layers": 0}
