"""The MoE token dispatcher: the all-to-all dispatch and combine of expert parallelism. It is dropless and unpadded."""

from collections.abc import Callable

import numpy as np

from xsp.api.ops import Tensor
from xsp.comm.collectives import all_gather, reduce_scatter
from xsp.comm.dry_run_routing import assumed_expert_counts
from xsp.comm.mesh import MeshShard
from xsp.comm.overlap import OverlappedExchanges
from xsp.layout.dims import TP
from xsp.layout.shard import Ints, even_split

_CHUNKS = 2
"""The number of chunks of a rank's experts. One chunk's rows travel while the other's matmuls run."""

RunExperts = Callable[[Tensor, range, Ints], Tensor]
"""Applies a range of this rank's experts to their rows, given the number of consecutive rows for each."""


def expert_chunks(experts: int, ep: int) -> list[range]:
    """Return the ranges of a rank's experts that have their own all-to-alls."""
    return [chunk for (chunk,) in even_split(experts // ep, min(_CHUNKS, experts // ep) if ep > 1 else 1)]


class TokenDispatcher:
    """The dispatch and combine of one MoE layer call, created from the top-k expert indices of the tp group's tokens.

    All ranks of the ep and tp groups must create it together, because it all-gathers their token counts. Reading the
    counts is the layer's only host sync. The all-to-all and the grouped matmuls need them on the host.

    With ep, each tp rank sends only its `own` part of the tokens. The receiving tp group all-gathers the rows, since
    each of its ranks has some features of every expert, and reduce-scatters the outputs.
    """

    def __init__(self, choices_TK: Tensor, experts: int, shard: MeshShard) -> None:
        mesh, ops, ep = shard.mesh, shard.mesh.ops, shard.mesh.dims.ep
        self._ops, self._kernels = ops, mesh.kernels
        self._ep, self._tp = mesh.group(mesh.dims.experts), mesh.group(TP)
        senders, local = self._tp.size if ep > 1 else 1, experts // ep
        (self.own,) = even_split(len(shard), senders)[self._tp.index % senders]
        self._chunks = expert_chunks(experts, ep)
        # The rows are sorted by chunk, then by rank and then by expert, so that each all-to-all has a contiguous input.
        by_rank = np.arange(experts).reshape(ep, local)
        places = np.argsort(np.concatenate([by_rank[:, chunk].ravel() for chunk in self._chunks]))
        if ep > 1:
            table = shard.shared(("expert places", experts), lambda: ops.from_numpy(places))
            own_TK = ops.narrow(choices_TK, 0, self.own)
            flat = ops.reshape(own_TK, [len(self.own) * own_TK.shape[1]])
            choices_TK = ops.reshape(ops.take(table, flat), own_TK.shape)
        self._permutation = mesh.kernels.sort_by_expert(choices_TK, experts)
        gathered = self._ep.all_gather(self._permutation.counts_E).wait()
        counts = ops.report(self._tp.all_gather(gathered).wait() if senders > 1 else gathered)
        counts = counts.reshape(senders, ep, experts)[..., places]
        if not ops.holds_values:
            counts = assumed_expert_counts(choices_TK.shape[1], experts, senders, shard)
        self._counts: Ints = counts.reshape(senders, ep, ep, local)
        """The rows by the sender's tp rank, the sender's ep rank, the receiver's ep rank and its expert."""
        self.tokens_per_expert: Ints = counts[:, self._ep.index].sum(0)
        """The number of the tp group's tokens that are routed to each expert."""

    def __call__(
        self, x_TC: Tensor, routing_weights_TK: Tensor, experts: RunExperts, meanwhile: Callable[[], Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the weighted sum of the experts' outputs for the `own` tokens, and the result of `meanwhile`.

        That function runs while the tokens travel. Without ep, the sum is this tp rank's partial one.
        """
        ops, index = self._ops, self._ep.index
        rows_RC = self._kernels.permute_tokens(x_TC, self._permutation)
        if self._ep.size == 1:
            rows_RC = experts(rows_RC, self._chunks[0], self.tokens_per_expert)
            return self._kernels.combine_tokens(rows_RC, routing_weights_TK, self._permutation), meanwhile()
        totals = [self._counts[self._tp.index][..., chunk].sum(2) for chunk in self._chunks]
        sizes = [(rows[index].tolist(), rows[:, index].tolist()) for rows in totals]
        exchanges, parts = OverlappedExchanges(self._ep), ops.split(rows_RC, [sum(send) for send, _ in sizes])
        arriving = [exchanges.start(parts.pop(0), send, receive) for send, receive in sizes]
        del rows_RC
        other = meanwhile()
        returning = [
            exchanges.start(self._run_chunk(arriving.pop(0).wait(), chunk, experts), receive, send)
            for chunk, (send, receive) in zip(self._chunks, sizes, strict=True)
        ]
        rows_RC = ops.concat([pending.wait() for pending in returning])
        return self._kernels.combine_tokens(rows_RC, routing_weights_TK, self._permutation), other

    def _run_chunk(self, rows_RC: Tensor, chunk: range, experts: RunExperts) -> Tensor:
        counts = self._counts[:, :, self._ep.index][..., chunk]
        tp_sizes, by_source = counts.sum((1, 2)).tolist(), counts.reshape(-1, len(chunk))
        rows_RC = self._regrouped(all_gather(rows_RC, self._tp, tp_sizes), by_source)
        rows_RC = experts(rows_RC, chunk, by_source.sum(0))
        return reduce_scatter(self._regrouped(rows_RC, by_source.T), self._tp, tp_sizes)

    def _regrouped(self, rows_RC: Tensor, sizes: Ints) -> Tensor:
        """Reorder runs of `sizes[a, b]` rows from a-major to b-major order.

        Rows arrive grouped by source rank, but the grouped matmul needs them grouped by expert.
        """
        ops = self._ops

        def transposed(x: Tensor, sizes: Ints) -> Tensor:
            starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)
            runs = zip(starts.T.ravel().tolist(), sizes.T.ravel().tolist(), strict=True)
            return ops.concat([ops.narrow(x, 0, range(start, start + size)) for start, size in runs if size])

        if 1 in sizes.shape or np.count_nonzero(sizes) < 2:
            return rows_RC
        return ops.custom_vjp(
            lambda x: ([transposed(x, sizes)], []), lambda _, grads: [transposed(grads[0], sizes.T)], rows_RC
        )[0]
