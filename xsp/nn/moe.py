"""The mixture-of-experts (MoE) layer, which is made of a router, routed experts and an optional shared expert.

Axes: T tokens, K experts per token, R rows dispatched to this rank's experts, C features.
"""

from typing import Protocol

from xsp.api.ops import Tensor
from xsp.comm.collectives import gather_over_tp, sum_over_tp
from xsp.comm.mesh import MeshShard
from xsp.comm.token_dispatcher import TokenDispatcher
from xsp.layout.shard import Ints
from xsp.nn.experts import Experts
from xsp.nn.flat_weights import narrowed
from xsp.nn.linear import Linear
from xsp.nn.model import BlockContext
from xsp.nn.parameter import Layer, Weights
from xsp.nn.router import Router


class SharedExpert(Protocol):
    """A layer that every token passes through beside its routed experts, such as a `GatedMLP` without biases."""

    def partial_sum(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensor:
        """Return this tp rank's partial sum of the output, for all tokens of the tp group."""


class GatedSharedExpert(Layer):
    """A shared expert whose output is multiplied by the sigmoid of `gate`, which has one output, as in Qwen2-MoE."""

    def __init__(self, expert: SharedExpert, gate: Linear) -> None:
        self.expert, self.gate = expert, gate

    def partial_sum(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensor:
        return self.expert.partial_sum(weights, x_TC, shard) * shard.mesh.ops.sigmoid(self.gate(weights, x_TC, shard))


class MixtureOfExperts(Layer):
    """Sends each token to the experts that the router selects, and sums their outputs with the routing weights."""

    def __init__(self, name: str, router: Router, experts: Experts, shared: SharedExpert | None = None) -> None:
        self.name, self.router, self.experts, self.shared = name, router, experts, shared

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> Tensor:
        shard.mesh.axes(self.name, tokens=len(shard), width=self.router.weight.shape[1]).check(x_TC, "tokens width")
        ops, gathered, x_TC = shard.mesh.ops, shard.tp_gathered, gather_over_tp(x_TC, shard)
        expert_ids_TK, routing_weights_TK = self.router(weights, x_TC, gathered, memo)
        if self.name not in memo:
            memo[self.name] = TokenDispatcher(expert_ids_TK, self.router.spec.experts, gathered)
        dispatcher: TokenDispatcher = memo[self.name]
        memo.tokens_per_expert[(self.router.expert_bias or self.router).name] = dispatcher.tokens_per_expert

        def experts(rows_RC: Tensor, chunk: range, counts: Ints) -> Tensor:
            own = weights if shard.mesh.dims.ep == 1 else narrowed(ops, weights, self.experts.parameters, chunk)
            return self.experts(own, rows_RC, counts, gathered)

        def shared() -> Tensor | None:
            return self.shared.partial_sum(weights, x_TC, gathered) if self.shared else None

        own, is_split = dispatcher.own, shard.mesh.dims.ep > 1 and shard.mesh.dims.tp > 1
        own_TC, own_TK = (ops.narrow(x, 0, own) if is_split else x for x in (x_TC, routing_weights_TK))
        y_TC, shared_TC = dispatcher(own_TC, own_TK, experts, shared)
        if is_split and shard.tp_ranges and shared_TC is None:
            return y_TC
        if is_split:  # The other tp ranks have the complete outputs for the other tokens.
            before, after = (
                ops.zeros([n, y_TC.shape[1]], ops.dtype(y_TC)) for n in (own.start, len(gathered) - own.stop)
            )
            y_TC = ops.concat([before, y_TC, after])
        return sum_over_tp(y_TC if shared_TC is None else y_TC + shared_TC, shard)
