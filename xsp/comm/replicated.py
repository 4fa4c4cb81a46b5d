"""Collectives whose result is replicated: every rank that works on a pack gets the same result for the full pack.

These ranks then compute the same loss, which must count only once. The backward pass therefore sends nothing, and each
rank just selects the gradient of its own tokens. The backward passes in `collectives` would multiply the gradient by
the number of ranks.
"""

from collections.abc import Sequence

import numpy as np

from xsp.api.ops import Tensor, Tensors
from xsp.comm.collectives import gather_over_tp, gather_rows
from xsp.comm.mesh import Mesh, MeshShard, require_shard
from xsp.errors import InputError
from xsp.layout.dims import SP, TP, GroupSpec
from xsp.layout.shard import Ints, indices_of


def gather_tokens(x: Tensor, shard: MeshShard) -> Tensor:
    """All-gather each rank's [tokens, ...] tensor into the full pack's order. Every sp rank must call this."""
    require_shard(shard, "gather_tokens")
    mesh, ops, indices = shard.mesh, shard.mesh.ops, [indices_of(ranges) for ranges in shard.sp_ranges]
    if not ops.is_tensor(x):
        raise InputError(f"gather_tokens: x must be a tensor of the backend in use, {mesh.backend.name}.")
    others = " ".join(f"axis{number}" for number in range(1, len(x.shape)))
    mesh.axes("gather_tokens", tokens=len(shard)).check(x, f"tokens {others}")

    def forward(x: Tensor) -> tuple[Tensors, Tensors]:
        rows = gather_rows(gather_over_tp(x, shard), mesh.group(SP), list(map(len, indices))).wait()
        return [ops.take(rows, ops.from_numpy(np.argsort(np.concatenate(indices))))], []

    return ops.custom_vjp(forward, lambda _, grads: _rows(grads[0], shard.indices, shard), x)[0]


def replicated_sum(x: Tensor, mesh: Mesh, groups: Sequence[GroupSpec]) -> Tensor:
    """Return the sum of the ranks' partial values over each of the `groups` in turn."""
    if not x.shape[0] or all(mesh.group(group).size == 1 for group in groups):
        return x
    return mesh.ops.custom_vjp(lambda x: ([_total(mesh.ops.copy(x), mesh, groups)], []), lambda _, grads: grads, x)[0]


def _total(x: Tensor, mesh: Mesh, groups: Sequence[GroupSpec]) -> Tensor:
    for group in groups:
        x = mesh.group(group).all_reduce(x).wait()
    return x


def sum_documents(values_T: Tensor, shard: MeshShard, groups: Sequence[GroupSpec] = (TP, SP)) -> Tensor:
    """Return one sum per document, from float32 values for `shard.tp_gathered` that are partial over the `groups`."""
    mesh, ops, documents = shard.mesh, shard.mesh.ops, shard.tp_gathered.documents

    def forward(values_T: Tensor) -> tuple[Tensors, Tensors]:
        if not shard.document_count:
            return [ops.copy(values_T)], []
        # An index_add would add the values one by one, which loses precision and is not deterministic on a GPU or NPU.
        parts = ops.split(values_T, np.bincount(documents, minlength=shard.document_count).tolist())
        sums = ops.concat([ops.sum(part, 0, keep=True) for part in parts])
        return [_total(sums, mesh, groups)], []

    return ops.custom_vjp(forward, lambda _, grads: _rows(grads[0], documents, shard), values_T)[0]


def _rows(grad: Tensor, rows: Ints, shard: MeshShard) -> Tensors:
    return [shard.mesh.ops.take(grad, shard.mesh.ops.from_numpy(rows))]
