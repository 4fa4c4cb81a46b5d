"""Estimated seconds for what a rehearsal did, from the target's round figures. They serve only to rank layouts."""

import numpy as np

from xsp.comm.dispatch import Routed
from xsp.comm.mesh import Mesh
from xsp.comm.record import Entry
from xsp.layout.hardware import Hardware
from xsp.nn.model import Block
from xsp.sequence.attention import Attended
from xsp.train.rehearsal import Visit


def computing(forward: Visit, backward: Visit, block: Block, mesh: Mesh) -> float:
    """A block's products, both ways. Norms, activations and linear attention's scans count for nothing."""
    attention = sum(_attention_flops(work) for work in forward.work + backward.work if isinstance(work, Attended))
    first, again = (sum(work.rows for work in visit.work if isinstance(work, Routed)) for visit in (forward, backward))
    pieces = [parameter.piece(mesh.grid, mesh.rank) for parameter in block.parameters if parameter.experts]
    # Forward, any recompute, the inputs' gradients, and the weights' if they train.
    experts = sum(2 * p.size // p.shape[0] * (first * (2 + p.parameter.trains) + again) for p in pieces)
    return (forward.flops + backward.flops + attention + experts) / mesh.backend.device.hardware.flops


def travelling(entry: Entry, rank: int, hardware: Hardware) -> float:
    nodes = [hardware.node_of(member) for member in entry.ranks]
    own = hardware.node_of(rank)
    near = nodes.count(own)
    inside = min(hardware.node_rate, hardware.pair_rate * max(near - 1, 1))
    if entry.send:
        away = sum(rows for rows, member in zip(entry.send, entry.ranks, strict=True) if member != rank)
        far = sum(rows for rows, node in zip(entry.send, nodes, strict=True) if node != own) / max(away, 1)
    else:  # A node's members share what a ring sends out of it, each through its own network card.
        far = 1 / near if near < len(nodes) else 0
    return hardware.latency + entry.sent * max(far / hardware.network_rate, (1 - far) / inside)


def _attention_flops(work: Attended) -> float:
    """Of the busiest rank. Forward has two products, and backward five."""
    shape, before = work.shape, work.mask.work_before
    pairs = max(
        sum(
            len(tile.heads) * int(np.diff(before(np.array([tile.queries.start, tile.queries.stop])))[0]) for tile in own
        )
        for own in work.plan.tiles
    )
    return 2.0 * pairs * (3 * shape.dim + 2 * shape.value_dim if work.backward else shape.dim + shape.value_dim)
