"""Gated DeltaNet: linear attention by the gated delta rule, after a short causal convolution."""

from dataclasses import dataclass, replace

from xsp.api.ops import Tensor, Tensors
from xsp.api.portable.pointwise import softplus
from xsp.comm.mesh import MeshShard
from xsp.layout.shard_dim import EvenShardDim, ReplicableShardDim, ShardDim
from xsp.nn.init import ONES, NormalInit
from xsp.nn.linear import ColumnParallelLinear, RowParallelLinear, project
from xsp.nn.model import BlockContext
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Layer, Parameter, Weights
from xsp.nn.workload import LayerFlops, LinearAttentionShape
from xsp.sequence.linear.conv import causal_conv_silu
from xsp.sequence.linear.delta import gated_delta_rule

_A_LOG_INIT = NormalInit(1.8, 0.9)
"""The init of `A_log`. It matches the mean and standard deviation of log(uniform(0, 16)), which transformers uses."""


@dataclass(frozen=True)
class DeltaSpec:
    """The sizes of a `GatedDeltaNet` layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    eps: float


class GatedDeltaNet(Layer):
    """A linear attention layer, as in Qwen3.5. Its heads are sharded over tp."""

    def __init__(self, name: str, width: int, spec: DeltaSpec, initial: NormalInit) -> None:
        self.name, self.spec = name, spec
        self.keys = keys = self._key_heads()
        self.values = values = EvenShardDim(spec.value_heads, "linear-attention value heads", spec.value_dim)
        gates = replace(values, width=1)
        self.in_projs = [
            ColumnParallelLinear(f"{name}.in_proj_{suffix}", width, dims, initial)
            for suffix, dims in self._projections(gates).items()
        ]
        shape = 2 * keys.size + values.size, 1, spec.conv_kernel
        self.conv = Parameter(f"{name}.conv1d.weight", shape, initial).split_rows([keys, keys, values])
        self.a_log = Parameter(f"{name}.A_log", (gates.size,), _A_LOG_INIT, weight_decay=False, tp_dim=gates)
        self.dt_bias = Parameter(f"{name}.dt_bias", (gates.size,), ONES, weight_decay=False, tp_dim=gates)
        self.norm = RMSNorm(f"{name}.norm", spec.value_dim, spec.eps)
        self.out = RowParallelLinear(f"{name}.out_proj", values, width, initial)

    def attention_shape(self) -> LinearAttentionShape:
        return LinearAttentionShape(self.keys, self.values, self.spec.conv_kernel)

    def flops(self) -> LayerFlops:
        """Count three matmuls per token with each head's state: K reads it, the update writes it, and Q reads it."""
        return LayerFlops(per_token=3 * 2 * self.spec.value_heads * self.spec.key_dim * self.spec.value_dim)

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> Tensor:
        mesh, ops, gathered = shard.mesh, shard.mesh.ops, shard.tp_gathered
        axes = mesh.axes(
            self.name, tokens=len(gathered), keys=mesh.local_count(self.keys), heads=mesh.local_count(self.values)
        )
        qkv_TC, gate_TC, beta_TH, dt_TH = self._project(weights, x_TC, shard)
        q, k, v = self._convolved(weights, qkv_TC, gathered)
        q_TKD, k_TKD = (axes.reshape(x, "tokens (keys dim) -> tokens keys dim") for x in (q, k))
        v_THE = axes.reshape(v, "tokens (heads dim) -> tokens heads dim")
        a_log_H, bias_H = (ops.cast(weights[p.name], "float32") for p in (self.a_log, self.dt_bias))
        decay_TH = -ops.exp(a_log_H) * softplus(ops, ops.cast(dt_TH, "float32") + bias_H)
        out_THE = gated_delta_rule(q_TKD, k_TKD, v_THE, decay_TH, ops.sigmoid(beta_TH), gathered, self.name)

        def gated_norm(out_THE: Tensor, gate_TC: Tensor, weight_E: Tensor) -> Tensor:
            out_RE = axes.reshape(out_THE, "tokens heads dim -> (tokens heads) dim")
            gate_RE = axes.reshape(gate_TC, "tokens (heads dim) -> (tokens heads) dim")
            normed_RE = mesh.kernels.gated_rms_norm(out_RE, gate_RE, weight_E, self.norm.eps)
            return axes.reshape(normed_RE, "(tokens heads) dim -> tokens (heads dim)")

        return self.out.with_recomputed_input(
            weights, gated_norm, (out_THE, gate_TC, weights[self.norm.weight.name]), shard
        )

    def _key_heads(self) -> ShardDim:
        return ReplicableShardDim(self.spec.key_heads, "linear-attention key heads", self.spec.key_dim)

    def _projections(self, gates: ShardDim) -> dict[str, list[ShardDim]]:
        """Return the outputs of each input projection, by the suffix of its name."""
        return {"qkv": [self.keys, self.keys, self.values], "z": [self.values], "b": [gates], "a": [gates]}

    def _project(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensors:
        """Return Q, K and V as one tensor, the output gate, and the logits of beta and of the decay."""
        qkv_TC, gate_TC, beta_dt_TH = project(
            [self.in_projs[:1], self.in_projs[1:2], self.in_projs[2:]], weights, x_TC, shard
        )
        return qkv_TC, gate_TC, *shard.mesh.ops.split(beta_dt_TH, [shard.mesh.local_count(self.values)] * 2, 1)

    def _convolved(self, weights: Weights, qkv_TC: Tensor, shard: MeshShard) -> Tensors:
        """Return Q, K and V after the convolution. They are convolved together, so only one halo is exchanged."""
        ops, axes = shard.mesh.ops, shard.mesh.axes(f"{self.name}.conv1d", width=self.spec.conv_kernel)
        weight_CW = axes.reshape(
            ops.concat([weights[part.name] for part in self.conv]), "inputs () width -> inputs width"
        )
        convolved_TC = causal_conv_silu(qkv_TC, weight_CW, shard, f"{self.name}.conv1d")
        return ops.split(
            convolved_TC, [shard.mesh.local_count(dim) * dim.width for dim in (self.keys, self.keys, self.values)], 1
        )


class GroupedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's form of the layer, with two input projections whose outputs are grouped by key head."""

    def _key_heads(self) -> ShardDim:
        return EvenShardDim(self.spec.key_heads, "linear-attention key heads", self.spec.key_dim)

    def _projections(self, gates: ShardDim) -> dict[str, list[ShardDim]]:
        return {suffix: [replace(self.keys, width=sum(widths))] for suffix, widths in self._widths().items()}

    def _widths(self) -> dict[str, list[int]]:
        """Return the widths of one key head's parts of each projection."""
        spec, ratio = self.spec, self.spec.value_heads // self.spec.key_heads
        return {"qkvz": [spec.key_dim] * 2 + [ratio * spec.value_dim] * 2, "ba": [ratio] * 2}

    def _project(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensors:
        ops = shard.mesh.ops
        axes = shard.mesh.axes(self.name, tokens=len(shard.tp_gathered), keys=shard.mesh.local_count(self.keys))
        outputs = project([[linear] for linear in self.in_projs], weights, x_TC, shard)
        # Copy the parts, because a view would keep the entire projection alive until backward.
        q, k, v, *others = (
            axes.reshape(ops.copy(part), "tokens keys dim -> tokens (keys dim)")
            for y_TC, widths in zip(outputs, self._widths().values(), strict=True)
            for part in ops.split(axes.reshape(y_TC, "tokens (keys dim) -> tokens keys dim"), widths, 2)
        )
        return ops.concat([q, k, v], 1), *others
