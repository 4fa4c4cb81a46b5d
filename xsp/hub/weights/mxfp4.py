"""Dequantization of MXFP4 matrices, in which each 32 consecutive e2m1 values of a row share a power-of-two scale."""

import numpy as np
from numpy.typing import NDArray

from xsp.hub.weights.fp8 import SliceReader

GROUP = 32
_SCALE_BIAS = 127
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([_VALUES[np.arange(256) & 15], _VALUES[np.arange(256) >> 4]], 1)
"""The two values in each byte. The lower four bits come first."""


def dequantize(blocks: SliceReader, scales: SliceReader, rows: slice, columns: range) -> NDArray[np.float32]:
    """Return a slice of a matrix in float32, from its `blocks` [rows, groups, 16] and its `scales` [rows, groups]."""
    groups = slice(columns.start // GROUP, -(-columns.stop // GROUP))
    exponents = scales((rows, groups)).astype(np.int32) - _SCALE_BIAS
    values = _PAIRS[blocks((rows, groups))].reshape(*exponents.shape, GROUP)
    with np.errstate(over="ignore"):  # Training reports a weight that is not finite.
        whole = np.ldexp(values, exponents[..., None]).reshape(len(exponents), exponents.shape[1] * GROUP)
    first = columns.start % GROUP
    return np.ascontiguousarray(whole[:, first : first + len(columns)], np.float32)
