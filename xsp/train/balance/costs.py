"""The modelled time of a document: its compute, and the traffic of its attention in an sp group of each size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import numpy_dtype
from xsp.layout.dims import ParallelDims
from xsp.layout.hardware import Hardware
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints
from xsp.nn.flops import Flops
from xsp.nn.model import Model
from xsp.nn.workload import AttentionShape

Seconds = NDArray[np.float64]


class GroupTraffic(NamedTuple):
    """The seconds that a rank spends in the collectives of attention, over all layers, for one micro-batch."""

    per_token: float
    """For each token that the rank holds."""
    fixed: float


@dataclass(frozen=True)
class CostModel:
    """Estimates the seconds of forward and backward on one tp group that runs the whole model."""

    per_token: float
    per_target: float
    per_pair: dict[int | None, float]
    """The seconds per (query, key) pair, by sliding window."""
    traffic: dict[int, GroupTraffic]
    """By the size of the sp group."""

    @classmethod
    def of(cls, model: Model, dims: ParallelDims, recompute: str, dtype: str, hardware: Hardware) -> "CostModel":
        flops, speed = Flops.of(model), hardware.flops * dims.tp
        # `Flops` counts three passes. Attention's backward computes the scores again, which is half a pass more.
        linear, attention = (3 + (recompute != "none")) / 3, (3.5 + (recompute == "full")) / 3
        shapes = (layer.attention_shape() for block in model.layers for layer in block.layers())
        heads = [shape for shape in shapes if isinstance(shape, AttentionShape)]
        passes, itemsize = 2 + (recompute == "full"), numpy_dtype(dtype).itemsize
        return cls(
            flops.per_token * linear / speed,
            flops.per_target / speed,
            {window: cost * attention / speed for window, cost in flops.per_pair.items()},
            {degree: _traffic(heads, passes, itemsize, degree, dims, hardware) for degree in dims.sp_degrees},
        )

    def seconds(self, lengths: Ints, targets: NDArray[np.float64]) -> Seconds:
        """Return the compute time of each document."""
        total: Seconds = lengths * self.per_token + targets * self.per_target
        for window, cost in self.per_pair.items():
            beyond = np.maximum(lengths - window, 0) if window else 0
            total += (lengths * (lengths + 1.0) - beyond * (beyond + 1.0)) / 2 * cost
        return total

    def pack_seconds(self, pack: Pack) -> float:
        """Return the compute time of all documents of a pack."""
        return float(self.seconds(np.diff(pack.cu_seqlens), pack.document_targets.astype(np.float64)).sum())

    def in_group(self, seconds: float, tokens: int, degree: int) -> float:
        """Return the time of an sp group for a micro-batch that has this compute time and this many tokens."""
        traffic = self.traffic[degree]
        return (seconds + tokens * traffic.per_token) / degree + traffic.fixed * bool(tokens)


def _traffic(
    layers: list[AttentionShape], passes: int, itemsize: int, degree: int, dims: ParallelDims, hardware: Hardware
) -> GroupTraffic:
    """Assume Ulysses, with copies of K and V if there are too few KV heads. The attention planner may do better."""
    ranks = dims.groups(dims.sp_group(degree))[0]
    local = sum(hardware.node_of(rank) == hardware.node_of(ranks[0]) for rank in ranks)
    local_bw = min(hardware.intra_node_bw, hardware.p2p_bw * max(local - 1, 1))
    per_byte = max((local - 1) / local_bw, (degree - local) / hardware.inter_node_bw) / degree
    elements = 0.0
    for shape in layers:
        heads, kv_heads = shape.heads.count / dims.tp, shape.kv_heads.count / dims.tp
        copies = max(kv_heads, min(degree, heads))
        fetched_again = copies * (copies > heads / 2 + kv_heads)  # So many would not be saved for backward.
        elements += (passes * (heads + copies) + fetched_again) * (shape.qk_dim + shape.value_dim)
    return GroupTraffic(elements * itemsize * per_byte, 2 * passes * len(layers) * hardware.latency * (degree > 1))
