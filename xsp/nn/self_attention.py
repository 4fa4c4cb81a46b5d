"""Self-attention with grouped-query attention (GQA), which includes multi-head and multi-query attention."""

from dataclasses import dataclass, replace

from xsp.api.ops import Tensor
from xsp.api.portable.pointwise import QKVSpec, rms_norm
from xsp.comm.mesh import MeshShard
from xsp.layout.dims import TP
from xsp.layout.shard_dim import EvenShardDim, ReplicableShardDim, ShardDim
from xsp.nn.init import ONES, NormalInit
from xsp.nn.linear import ColumnParallelLinear, RowParallelLinear, project
from xsp.nn.model import BlockContext
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Layer, Parameter, Weights
from xsp.nn.rotary import Rotary
from xsp.nn.workload import AttentionShape
from xsp.sequence.attention import attend


@dataclass(frozen=True)
class AttentionSpec:
    """The sizes and options of a `SelfAttention` layer. `dim` is the head dimension."""

    heads: int
    kv_heads: int
    dim: int
    rotary: Rotary
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float | None = None
    """If set, an RMSNorm with this epsilon is applied to each head of Q and K before the rotary embedding."""
    window: int | None = None
    centred_norms: bool = False
    gated: bool = False
    """The query projection also outputs a gate after each head. The gate's sigmoid multiplies the head's output."""
    scale: float | None = None
    """The softmax scale. The default is 1 / sqrt(dim)."""

    @property
    def shard_dims(self) -> tuple[ShardDim, ShardDim]:
        """The query heads and the KV heads. tp replicates the KV heads if there are fewer than ranks."""
        return EvenShardDim(self.heads, "query heads", self.dim), ReplicableShardDim(
            self.kv_heads, "KV heads", self.dim
        )


class ProjectionNorm(Layer):
    """An RMSNorm of Q and one of K, each over all heads together, as in OLMo and MiniMax-M2."""

    def __init__(self, name: str, spec: AttentionSpec, eps: float) -> None:
        self.eps = eps
        self.weights = [
            Parameter(f"{name}.{label}_norm.weight", (dim.size,), ONES, weight_decay=False, tp_dim=dim)
            for label, dim in zip("qk", spec.shard_dims, strict=True)
        ]

    def __call__(self, weights: Weights, qkv_TC: Tensor, widths: list[int], shard: MeshShard) -> Tensor:
        ops, tp = shard.mesh.ops, shard.mesh.group(TP)

        def norm(x_TC: Tensor, weight: Parameter) -> Tensor:
            if tp.size == 1:
                return shard.mesh.kernels.rms_norm(x_TC, weights[weight.name], self.eps)
            # Every head is on equally many ranks, so the mean of the ranks' means is right for replicated heads too.
            return rms_norm(ops, x_TC, weights[weight.name], self.eps, average)

        def average(mean_T1: Tensor) -> Tensor:
            return tp.all_reduce(mean_T1).wait() / tp.size if len(shard) else mean_T1

        *q_and_k, v_TC = ops.split(qkv_TC, widths, 1)
        return ops.concat([*map(norm, q_and_k, self.weights), v_TC], 1)


def attention_sinks(name: str, spec: AttentionSpec, initial: NormalInit) -> Parameter:
    """Declare the attention sinks of the layer `name`: one score per head that takes part in every softmax."""
    heads = replace(spec.shard_dims[0], width=1)
    return Parameter(f"{name}.sinks", (spec.heads,), initial, weight_decay=False, tp_dim=heads)


class SelfAttention(Layer):
    """A causal GQA layer, whose heads are sharded over tp.

    If the checkpoint stores Q, K and V as one projection, `fused` is that projection's name. `out` is the name of the
    output projection.
    """

    def __init__(
        self,
        name: str,
        width: int,
        spec: AttentionSpec,
        initial: NormalInit,
        *,
        fused: str = "",
        out: str = "o_proj",
        projection_norm: ProjectionNorm | None = None,
        sinks: Parameter | None = None,
    ) -> None:
        self.name, self.spec, self.projection_norm, self.sinks = name, spec, projection_norm, sinks
        self.heads, self.kv = spec.shard_dims
        q, kv = replace(self.heads, width=spec.dim * (1 + spec.gated)), self.kv
        parts: dict[str, list[ShardDim]]
        parts = {fused: [q, kv, kv]} if fused else {"q_proj": [q], "k_proj": [kv], "v_proj": [kv]}
        self.qkv = [
            ColumnParallelLinear(f"{name}.{label}", width, dims, initial, bias=spec.qkv_bias)
            for label, dims in parts.items()
        ]
        self.out = RowParallelLinear(f"{name}.{out}", self.heads, width, initial, bias=spec.out_bias)
        eps, centred = spec.qk_norm_eps, spec.centred_norms
        self.norms = [RMSNorm(f"{name}.{label}_norm", spec.dim, eps, centred=centred) for label in "qk"] if eps else []

    def attention_shape(self) -> AttentionShape:
        return AttentionShape(self.heads, self.kv, self.spec.dim, self.spec.dim, self.spec.window)

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> Tensor:
        spec, mesh, gathered = self.spec, shard.mesh, shard.tp_gathered
        axes = mesh.axes(self.name, tokens=len(gathered), heads=mesh.local_count(self.heads), dim=spec.dim)
        (qkv_TC,) = project([self.qkv], weights, x_TC, shard)
        packed = QKVSpec(
            mesh.local_count(self.heads),
            mesh.local_count(self.kv),
            spec.dim,
            spec.gated,
            spec.qk_norm_eps or 0.0,
            spec.centred_norms,
            spec.rotary.interleaved,
            float(spec.rotary.scale),
        )
        kv_TC = mesh.ops.narrow(qkv_TC, 1, range(qkv_TC.shape[1])[packed.widths[0] :])
        mesh.axes(self.name, tokens=len(gathered), both=2, kv=packed.kv_heads, dim=spec.dim).check(
            kv_TC, "tokens (both kv dim)"
        )
        if self.projection_norm:
            qkv_TC = self.projection_norm(weights, qkv_TC, packed.widths, gathered)
        norms, (cos_T1D, sin_T1D) = [weights[norm.weight.name] for norm in self.norms], spec.rotary.tables(gathered)
        q_THD, k_TKD, v_TKD, *gate = mesh.kernels.qk_norm_rotary(qkv_TC, norms, cos_T1D, sin_T1D, packed)
        results = memo if memo.keeps_attention else None
        sinks_H = weights[self.sinks.name] if self.sinks else None
        out_THD = attend(
            q_THD,
            k_TKD,
            v_TKD,
            gathered,
            self.name,
            scale=spec.scale,
            window=spec.window,
            sinks=sinks_H,
            results=results,
        )
        flat = "tokens heads dim -> tokens (heads dim)"
        if spec.gated:
            return self.out.with_recomputed_input(
                weights, lambda y, g: axes.reshape(y * mesh.ops.sigmoid(g), flat), (out_THD, *gate), shard
            )
        return self.out(weights, axes.reshape(out_THD, flat), shard)
