"""MoE load balancing across a step: the auxiliary loss's weight, the auxiliary-loss-free bias update, and the load."""

from collections.abc import Mapping, Sequence

import numpy as np

from xsp.comm.mesh import Channel, Mesh
from xsp.config.schema import MoeConfig
from xsp.errors import InputError
from xsp.layout.dims import DP_SP
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints
from xsp.nn.model import Model
from xsp.nn.parameter import Role
from xsp.train.optim.flat_param import FlatParam
from xsp.train.step_loss import counted_here


def check_balance(moe: MoeConfig, model: Model) -> None:
    """Reject an `moe` setting that would have no effect, or whose effect could not be saved."""
    parameters = model.parameters.values()
    if moe.balance_loss and not any(parameter.experts for parameter in parameters):
        raise InputError("moe.balance_loss is set, but the model has no experts. Set it to 0.")
    roles = {parameter.role for parameter in parameters}
    if moe.bias_rate and Role.FROZEN_BUFFER in roles and Role.BUFFER not in roles:
        raise InputError("moe.bias_rate is set, but model.freeze matches every expert bias. Set it to 0.")
    if moe.bias_rate and Role.BUFFER not in roles:
        raise InputError("moe.bias_rate is set, but the model has no expert bias (DeepSeek-V3 has one). Set it to 0.")
    if moe.bias_rate and model.adapted:
        raise InputError("moe.bias_rate is set, but a LoRA adapter cannot store a changed expert bias. Set it to 0.")


def balance_loss_weight(moe: MoeConfig, micro_batches: Sequence[Pack], mesh: Mesh) -> float:
    """Return the weight of one document's load-balancing loss. The loss is a mean over all documents of the step."""
    if not moe.balance_loss:
        return 0.0
    documents = sum(len(pack.cu_seqlens) - 1 for pack in counted_here(micro_batches, mesh))
    return moe.balance_loss / max(float(mesh.gather_numbers([documents]).sum()), 1.0)


def expert_load(tokens_per_expert: Mapping[str, Ints], mesh: Mesh) -> float:
    """Return the tokens of the busiest expert over the mean, in the least balanced MoE layer of this stage, or 0."""
    if not tokens_per_expert:
        return 0.0
    ops, layers = mesh.ops, list(tokens_per_expert.values())
    totals = np.concatenate(layers).astype(np.float32)
    if (group := mesh.group(DP_SP, Channel.WEIGHTS)).size > 1:
        totals = ops.report(group.all_reduce(ops.from_numpy(totals)).wait())
    loads = np.split(totals, np.cumsum([len(counts) for counts in layers[:-1]]))
    return max((float(load.max() / load.mean()) for load in loads if load.any()), default=0.0)


def update_expert_bias(
    rate: float, tokens_per_expert: Mapping[str, Ints], biases: Mapping[str, FlatParam], mesh: Mesh
) -> None:
    """Raise the bias of each expert that received fewer tokens than the mean, and lower it for those with more."""
    tokens_per_expert = {name: counts for name, counts in tokens_per_expert.items() if name in biases}
    if not rate or not tokens_per_expert:
        return
    totals = (
        mesh.group(DP_SP, Channel.WEIGHTS)
        .gather_numbers(np.concatenate(list(tokens_per_expert.values())).tolist())
        .sum(0)
    )
    for name, load in zip(
        tokens_per_expert,
        np.split(totals, np.cumsum([len(counts) for counts in tokens_per_expert.values()])),
        strict=False,
    ):
        change = mesh.ops.from_numpy((rate * np.sign(load.mean() - load)).astype(np.float32))
        mesh.ops.add_into(biases[name].views(biases[name].local_shard)[name], change)
