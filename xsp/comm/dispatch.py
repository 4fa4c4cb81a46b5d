"""Taking tokens to the ranks that hold their experts, and the answers back. No token is dropped, and nothing padded."""

import numpy as np

from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.routing import even_choices
from xsp.comm.collectives import all_to_all
from xsp.comm.mesh import MeshShard
from xsp.layout.shard import Ints, even_split


class Dispatch:
    """Made from `choices`, each token's experts. All ranks of the ep group make one, and exchange their counts."""

    def __init__(self, choices: Ints, experts: int, shard: MeshShard, where: str) -> None:
        mesh = shard.mesh
        self._ops, self._group = mesh.ops, mesh.group(mesh.grid.experts)
        self._axes = mesh.axes(where, tokens=choices.shape[0], chosen=choices.shape[1])
        self._sorted = _Order(mesh.ops, choices.ravel())
        self._tokens = mesh.ops.from_numpy(self._sorted.order // choices.shape[1])
        counts = self._group.gather_numbers(np.bincount(choices.ravel(), minlength=experts).tolist()).astype(np.int64)
        if not mesh.ops.holds_values:
            counts = _assumed_counts(choices.shape[1], experts, shard)
        by_rank = counts.reshape(self._group.size, self._group.size, experts // self._group.size)
        arriving = by_rank[:, self._group.index]
        self._send, self._receive = by_rank[self._group.index].sum(1).tolist(), arriving.sum(1).tolist()
        self.counts: Ints = arriving.sum(0)
        """The rows for each of this rank's experts."""
        # Rows arrive rank by rank, and the experts want theirs together.
        labels = np.repeat(np.tile(np.arange(arriving.shape[1]), len(arriving)), arriving.ravel())
        self._regrouped = _Order(mesh.ops, labels) if self._group.size > 1 else None

    def there(self, x_TC: Tensor) -> Tensor:
        """The rows that this rank's experts get, expert by expert."""
        ops = self._ops

        def backward(_: Tensors, grads: Tensors) -> Tensors:
            terms = self._axes.reshape(ops.take(grads[0], self._sorted.back), "(tokens chosen) c -> tokens chosen c")
            return [ops.sum(terms, 1)]

        (rows,) = ops.custom_vjp(lambda x: ([ops.take(x, self._tokens)], []), backward, x_TC)
        rows = all_to_all(rows, self._group, self._send, self._receive)
        return self._regrouped.applied(rows) if self._regrouped else rows

    def back(self, rows: Tensor) -> Tensor:
        """Each token's answers, as [tokens, chosen, features]."""
        rows = self._regrouped.undone(rows) if self._regrouped else rows
        rows = self._sorted.undone(all_to_all(rows, self._group, self._receive, self._send))
        return self._axes.reshape(rows, "(tokens chosen) features -> tokens chosen features")


class _Order:
    """The stable sort of some labels. Its gradient is the inverse permutation, which needs no sums."""

    def __init__(self, ops: Ops, labels: Ints) -> None:
        # NumPy sorts 16-bit integers in linear time.
        self.order = np.argsort(labels.astype(np.uint16) if labels.max(initial=0) < 2**16 else labels, kind="stable")
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.arange(len(inverse))
        self._ops, self.forth, self.back = ops, ops.from_numpy(self.order), ops.from_numpy(inverse)

    def applied(self, x: Tensor) -> Tensor:
        return self._taken(x, self.forth, self.back)

    def undone(self, x: Tensor) -> Tensor:
        return self._taken(x, self.back, self.forth)

    def _taken(self, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ops = self._ops
        return ops.custom_vjp(lambda x: ([ops.take(x, index)], []), lambda _, dy: [ops.take(dy[0], inverse)], x)[0]


def _assumed_counts(chosen: int, experts: int, shard: MeshShard) -> Ints:
    """For shapes alone: every rank routes evenly. Unless the record has their lengths, all packs are like this one."""
    grid, record = shard.mesh.grid, shard.mesh.record
    lengths = record.lengths[record.batch] if record.lengths else (int(shard.bounds[-1]),) * grid.dp
    ranks, shares = shard.mesh.group(grid.experts).ranks, {n: even_split(n, grid.sp) for n in set(lengths)}
    tokens = [len(shares[lengths[grid.index("dp", rank)]][grid.index("sp", rank)][0]) for rank in ranks]
    counts = {n: np.bincount(even_choices(n, chosen, experts).ravel(), minlength=experts) for n in set(tokens)}
    return np.stack([counts[n] for n in tokens])
