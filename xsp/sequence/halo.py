"""The few rows of a document that lie just outside each of a rank's token ranges."""

from collections.abc import Iterator

import numpy as np

from xsp.api.ops import Tensor
from xsp.api.transport import Pending
from xsp.comm.mesh import MeshShard
from xsp.layout.grid import SEQUENCE
from xsp.layout.shard import Ints, Ownership, indices_of


class Halo:
    """Up to `reach` rows for each range that is not empty: before it if `way` is -1, and after it if 1."""

    def __init__(self, shard: MeshShard, reach: int, way: int) -> None:
        self._group = group = shard.mesh.group(SEQUENCE)
        halos = [[_beside(part, shard.bounds, reach, way) for part in ranges if part] for ranges in shard.owners]
        self.sizes = [len(halo) for halo in halos[group.index]]
        self._needed = any(halo for each in halos for halo in each)

        sent = [list(_held(shard.owners, group.index, each)) for each in halos]
        received = [list(_held(shard.owners, member, halos[group.index])) for member in range(group.size)]
        self._counts = [[sum(len(tokens) for tokens, _ in runs) for runs in side] for side in (sent, received)]
        self._sent = [rows for runs in sent for _, rows in runs] or [range(0)]
        arriving = indices_of(tuple(tokens for runs in received for tokens, _ in runs))
        wanted, order = indices_of(tuple(halos[group.index])), np.argsort(arriving)
        rows = order[np.searchsorted(arriving, wanted, sorter=order)]
        self._order = None if np.array_equal(arriving, wanted) else group.ops.from_numpy(rows)

    def exchange(self, *xs_TC: Tensor) -> Pending[Tensor]:
        """The halos of this rank's ranges, end to end, with the channels of all `xs` side by side."""
        ops = self._group.ops
        # Slices and not a gather, which may first copy all of a strided input.
        sent = ops.concat([ops.concat([ops.narrow(x, 0, rows) for rows in self._sent]) for x in xs_TC], 1)
        if not self._needed:
            return Pending.ready(sent)  # No document crosses an edge, and all ranks know it.
        received = self._group.send_recv(sent, *self._counts)
        return received.then(lambda rows: rows if self._order is None else ops.take(rows, self._order))


def _beside(part: range, bounds: Ints, reach: int, way: int) -> range:
    if way < 0:
        return range(max(part.start - reach, int(bounds[np.searchsorted(bounds, part.start, "right") - 1])), part.start)
    return range(part.stop, min(part.stop + reach, int(bounds[np.searchsorted(bounds, part.stop)])))


def _held(owners: Ownership, member: int, halos: list[range]) -> Iterator[tuple[range, range]]:
    """Each run of these halos that a member holds, as positions in the pack and as rows of that member."""
    for halo in halos:
        row = 0
        for part in owners[member]:
            if tokens := range(max(halo.start, part.start), min(halo.stop, part.stop)):
                yield tokens, range(row + tokens.start - part.start, row + tokens.stop - part.start)
            row += len(part)
