"""The blocks that decoders are made of."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from xsp.api.ops import Tensor, Tensors
from xsp.comm.collectives import gather_over_tp, sum_over_tp
from xsp.comm.mesh import MeshShard
from xsp.layout.units import Units
from xsp.nn.linear import ColumnLinear
from xsp.nn.logits import check_vocabulary
from xsp.nn.loss import summed_cross_entropy
from xsp.nn.model import Block, Memo
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Parameter, Weights


class Sublayer(Protocol):
    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: Memo) -> Tensor: ...


class Embedding(Block):
    """Looking up the `padding` token gives its row no gradient, as in transformers."""

    def __init__(self, table: Parameter, padding: int | None = None) -> None:
        self.name, self.padding = table.name.removesuffix(".weight"), padding
        self.table = replace(table, units=_vocabulary(table))

    def __call__(self, weights: Weights, x: None, shard: MeshShard, memo: Memo) -> tuple[Tensor, None]:
        check_vocabulary(shard, "input_ids", self.table.shape[0], self.name)
        return sum_over_tp(self._own_rows(weights[self.table.name], shard.joined), shard), None

    def _own_rows(self, table: Tensor, shard: MeshShard) -> Tensor:
        """Zeros for a token whose row another rank of the tp group holds."""
        ops, dtype, width = shard.mesh.ops, shard.mesh.ops.dtype(table), self.table.shape[1]
        own, ids = self.table.piece(shard.mesh.grid, shard.mesh.rank).box[0], shard.input_ids
        held = (own.start <= ids) & (ids < own.stop)

        def forward(table: Tensor) -> tuple[Tensors, Tensors]:
            rows = ops.take(table, ops.from_numpy(ids[held] - own.start))
            if held.all():
                return [rows], []
            return [ops.index_add(ops.zeros([len(ids), width], dtype), ops.from_numpy(np.flatnonzero(held)), rows)], []

        def backward(_: Tensors, grads: Tensors) -> Tensors:
            # A frequent token's many rows are summed in float32, and rounded once.
            kept = np.flatnonzero(held & (ids != self.padding))
            tokens, slots = np.unique(ids[kept] - own.start, return_inverse=True)
            rows = ops.cast(ops.take(grads[0], ops.from_numpy(kept)), "float32")
            sums = ops.index_add(ops.zeros([len(tokens), width], "float32"), ops.from_numpy(slots), rows)
            return [ops.index_add(ops.zeros([len(own), width], dtype), ops.from_numpy(tokens), ops.cast(sums, dtype))]

        return ops.custom_vjp(forward, backward, table)[0]


class DecoderLayer(Block):
    def __init__(
        self, name: str, width: int, eps: float, attention: Sublayer, mlp: Sublayer, *, centred: bool = False
    ) -> None:
        self.name = name
        self.attention_norm, self.attention = RMSNorm(f"{name}.input_layernorm", width, eps, centred=centred), attention
        self.mlp_norm, self.mlp = RMSNorm(f"{name}.post_attention_layernorm", width, eps, centred=centred), mlp

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: Memo) -> tuple[Tensor, Tensor | None]:
        x_TC = x_TC + self.attention(weights, self.attention_norm(weights, x_TC, shard), shard, memo)
        x_TC = x_TC + self.mlp(weights, self.mlp_norm(weights, x_TC, shard), shard, memo)
        return x_TC, memo.losses.pop() if memo.losses else None


class Head(Block):
    """The last norm, the output projection and the loss. The projection is shaped like the embedding's `table`."""

    def __init__(self, norm: RMSNorm, name: str, table: Parameter, *, tied: bool) -> None:
        self.name, self.norm = name, norm
        self.projection = ColumnLinear(name, table.shape[1], [_vocabulary(table)], table.initial)
        if tied:
            self.projection.matrices = [replace(table, units=_vocabulary(table))]

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: Memo) -> tuple[Tensor, None]:
        ops, (matrix,), adapter = shard.mesh.ops, self.projection.matrices, self.projection.adapter
        check_vocabulary(shard, "targets", matrix.shape[0], self.name)
        hidden_TC = self.norm(weights, x_TC, shard)
        if adapter:
            low_TR = adapter.scaled(adapter.lowered(weights, hidden_TC, shard), shard)
            both = gather_over_tp(ops.concat([hidden_TC, low_TR], 1), shard)
            inputs = ops.split(both, [hidden_TC.shape[1], low_TR.shape[1]], 1)
        else:
            inputs = [gather_over_tp(hidden_TC, shard)]
        matrices = [weights[factor.name] for factor in (matrix, *(adapter.ups if adapter else ()))]
        own = matrix.piece(shard.mesh.grid, shard.mesh.rank).box[0]
        return summed_cross_entropy(inputs, matrices, own, shard.joined, self.name), None


def _vocabulary(table: Parameter) -> Units:
    return Units(table.shape[0], "tokens of vocabulary")
