"""The MoE router: top-k routing, routing weights, and the auxiliary load-balancing loss."""

from dataclasses import dataclass

import numpy as np

from xsp.api.ops import Ops, Tensor
from xsp.comm.mesh import MeshShard
from xsp.layout.dims import SP
from xsp.layout.shard import Ints
from xsp.nn.init import ZEROS, NormalInit
from xsp.nn.lora.factors import LoraFactors
from xsp.nn.model import BlockContext
from xsp.nn.parameter import Layer, Parameter, Role, Weights
from xsp.nn.workload import RoutingShape


@dataclass(frozen=True)
class RoutingSpec:
    """The settings of top-k routing: each token goes to `top_k` of the `experts`."""

    experts: int
    top_k: int
    sigmoid: bool = False
    """Use sigmoid scores instead of a softmax, and add an expert bias for the selection, as DeepSeek-V3 does."""
    groups: int = 1
    topk_groups: int = 1
    """For group-limited routing, how many of the `groups` of experts a token may use."""
    normalized: bool = True
    """Divide the selected experts' scores by their sum (`norm_topk_prob`)."""
    scale: float = 1.0
    """The factor on the routing weights (`routed_scaling_factor`)."""


class Router(Layer):
    """Selects each token's top-k experts, in float32. All ranks of a tp group route the group's tokens identically.

    `bias` adds a trained bias to the logits. `expert_bias` replaces the name of the expert bias of sigmoid routing.
    """

    def __init__(
        self,
        name: str,
        width: int,
        spec: RoutingSpec,
        initial: NormalInit,
        *,
        bias: bool = False,
        expert_bias: str = "",
    ) -> None:
        self.name, self.spec = name, spec
        self.weight = Parameter(f"{name}.weight", (spec.experts, width), initial)
        self.biases = [Parameter(f"{name}.bias", (spec.experts,), ZEROS, weight_decay=False)] if bias else []
        buffer = Parameter(
            expert_bias or f"{name}.e_score_correction_bias",
            (spec.experts,),
            ZEROS,
            requires_grad=False,
            role=Role.BUFFER,
            keep_fp32=True,
        )
        self.expert_bias = buffer if spec.sigmoid else None
        self.adapter: LoraFactors | None = None

    @property
    def modules(self) -> list[str]:
        return [self.name]

    def adapt(self, rank: int, alpha: float, dropout: float) -> None:
        """Add a LoRA adapter. As in PEFT, it changes the weight itself, and so has no dropout."""
        self.adapter = LoraFactors(self.name, [self.weight], rank, alpha, 0.0)

    def routing_shape(self) -> RoutingShape:
        return RoutingShape(self.spec.experts, self.spec.top_k)

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their routing weights. Both are [tokens, top_k], and stay on the device."""
        ops, spec = shard.mesh.ops, self.spec
        axes = shard.mesh.axes(self.name, tokens=len(shard), experts=spec.experts, top_k=spec.top_k)
        logits_TE = self._logits(weights, x_TC, shard.mesh.ops)
        scores_TE = ops.sigmoid(logits_TE) if spec.sigmoid else ops.softmax(logits_TE)
        # Recomputed scores may differ in the last bit, so the recomputation reuses the first selection.
        if self.name not in memo:
            with ops.no_grad():
                biased_TE = scores_TE + weights[self.expert_bias.name] if self.expert_bias else scores_TE
                memo[self.name] = self.select(biased_TE, shard)
        expert_ids = memo[self.name]
        if memo.balance:
            memo.losses.append(self._balance_loss(scores_TE, expert_ids, shard) * (memo.balance / shard.mesh.dims.tp))
        indices = self._flat_indices(expert_ids, "tokens", np.arange(len(shard)), shard)
        selected = ops.take(axes.reshape(scores_TE, "tokens experts -> (tokens experts)"), indices)
        routing_weights_TK = axes.reshape(selected, "(tokens top_k) -> tokens top_k")
        if spec.normalized:
            routing_weights_TK = routing_weights_TK / (ops.sum(routing_weights_TK, 1, keep=True) + 1e-20)
        return expert_ids, routing_weights_TK * spec.scale

    def select(self, scores_TE: Tensor, shard: MeshShard) -> Tensor:
        """Return the indices of each token's experts. A group's score is the sum of its two highest scores."""
        return shard.mesh.kernels.top_experts(scores_TE, self.spec.top_k, self.spec.groups, self.spec.topk_groups)

    def _logits(self, weights: Weights, x_TC: Tensor, ops: Ops) -> Tensor:
        def read(parameter: Parameter) -> Tensor:
            return ops.cast(weights[parameter.name], "float32")

        weight_EC = read(self.weight)
        if lora := self.adapter:
            weight_EC = weight_EC + ops.matmul(read(lora.lora_b[0]), read(lora.lora_a)) * lora.scale
        return ops.linear(ops.cast(x_TC, "float32"), weight_EC, *map(read, self.biases))

    def _flat_indices(self, expert_ids_TK: Tensor, table: str, rows_T: Ints, shard: MeshShard) -> Tensor:
        """Return each selected expert as an index into a flattened [rows, experts] table, given each token's row."""
        ops, experts = shard.mesh.ops, self.spec.experts
        starts_T1 = shard.cached(("router", table, experts), lambda: ops.from_numpy(rows_T[:, None] * experts))
        return ops.reshape(expert_ids_TK + starts_T1, [len(shard) * self.spec.top_k])

    def _balance_loss(self, scores_TE: Tensor, expert_ids: Tensor, shard: MeshShard) -> Tensor:
        """Return the contribution of this rank's tokens to the sequence-level load-balancing loss.

        The loss is the sum, over documents and experts, of the expert's relative load times its mean normalized score.
        The relative load is 1 under perfect balance. It is counted over the complete document, across all sp ranks.
        """
        ops, experts, lengths = shard.mesh.ops, self.spec.experts, np.diff(shard.cu_seqlens)[:, None]
        documents = np.searchsorted(shard.cu_seqlens, shard.indices, "right") - 1
        indices = self._flat_indices(expert_ids, "documents", documents, shard)
        ones = ops.zeros(indices.shape, "float32") + 1.0
        counts = ops.index_add(ops.zeros([len(lengths) * experts], "float32"), indices, ones)
        factors_D1 = ops.from_numpy((experts / self.spec.top_k / lengths**2).astype(np.float32))
        factors_DE = ops.reshape(counts, [len(lengths), experts]) * factors_D1
        if len(lengths):
            factors_DE = shard.mesh.group(SP).all_reduce(factors_DE).wait()
        probs_TE = scores_TE / (ops.sum(scores_TE, 1, keep=True) + 1e-20)
        return ops.sum(ops.sum(probs_TE * ops.take(factors_DE, ops.from_numpy(documents)), 1), 0)


class GreedyGroupRouter(Router):
    """DeepSeek-V2's group-limited routing, in which a group's score is its single highest softmax score."""

    def select(self, scores_TE: Tensor, shard: MeshShard) -> Tensor:
        ops, kernels, spec, tokens = shard.mesh.ops, shard.mesh.kernels, self.spec, len(shard)
        axes = shard.mesh.axes(self.name, tokens=tokens, groups=spec.groups, size=spec.experts // spec.groups)
        scores_TGS = axes.reshape(scores_TE, "tokens (groups size) -> tokens groups size")
        best_TK = kernels.top_experts(ops.max(scores_TGS, 2), spec.topk_groups)
        one_hot = ops.take(
            ops.from_numpy(np.eye(spec.groups, dtype=np.float32)), axes.reshape(best_TK, "tokens best -> (tokens best)")
        )
        allowed_TG = ops.sum(ops.reshape(one_hot, [tokens, spec.topk_groups, spec.groups]), 1)
        # The scores are in [0, 1], so subtracting 2 puts the other groups' experts last.
        masked_TGS = scores_TGS + axes.reshape((allowed_TG - 1.0) * 2.0, "tokens groups -> tokens groups ()")
        return kernels.top_experts(axes.reshape(masked_TGS, "tokens groups size -> tokens (groups size)"), spec.top_k)
