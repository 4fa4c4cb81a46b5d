"""The portable causal convolution with SiLU. `Kernels` has the contracts. Axes: T tokens, C channels, W taps."""

from functools import reduce

import numpy as np

from xsp.api.ops import Ops, Tensor, Tensors
from xsp.layout.shard import Ints


def forward(ops: Ops, x_TC: Tensor, taps_CW: Tensor, bounds: Ints) -> Tensor:
    z_TC = _weighted(ops, _shifted(ops, x_TC, bounds, taps_CW.shape[1], -1), taps_CW)
    return ops.cast(z_TC * ops.sigmoid(z_TC), ops.dtype(x_TC))


def backward(
    ops: Ops, dy_TC: Tensor, x_TC: Tensor, taps_CW: Tensor, bounds: Ints, learns: bool
) -> tuple[Tensor, Tensor | None]:
    earlier = _shifted(ops, x_TC, bounds, taps_CW.shape[1], -1)
    z_TC = _weighted(ops, earlier, taps_CW)
    sigmoid_TC = ops.sigmoid(z_TC)
    dz_TC = ops.cast(dy_TC, "float32") * sigmoid_TC * (1.0 + z_TC - z_TC * sigmoid_TC)
    dx_TC = ops.cast(_weighted(ops, _shifted(ops, dz_TC, bounds, taps_CW.shape[1], 1), taps_CW), ops.dtype(x_TC))
    if not learns:
        return dx_TC, None
    return dx_TC, ops.permute(ops.concat([ops.sum(x * dz_TC, 0, keep=True) for x in earlier[::-1]]), [1, 0])


def _shifted(ops: Ops, x_TC: Tensor, bounds: Ints, width: int, way: int) -> Tensors:
    """For each distance from 0, every token's neighbour in its document or else zeros, in float32."""
    rows = np.arange(bounds[-1])
    padded, documents = ops.pad(ops.cast(x_TC, "float32"), 0, len(rows) + 1), np.searchsorted(bounds, rows, "right")
    near = (rows + way * distance for distance in range(width))
    indices = (np.where(np.searchsorted(bounds, at, "right") == documents, at, len(rows)) for at in near)
    return [ops.take(padded, ops.from_numpy(index)) for index in indices]


def _weighted(ops: Ops, shifted: Tensors, taps_CW: Tensor) -> Tensor:
    taps = ops.split(ops.contiguous(ops.permute(ops.cast(taps_CW, "float32"), [1, 0])), [1] * len(shifted))
    return reduce(ops.accumulate, (x * tap for x, tap in zip(shifted, taps[::-1], strict=True)))
