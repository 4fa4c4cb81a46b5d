"""Dequantization of block-scaled FP8 weights: an e4m3 matrix, with one scale for each block of rows and columns."""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from xsp.io.safetensors import DTYPES, TensorInfo

BlockShape = tuple[int, int]
SliceReader = Callable[[tuple[slice, ...]], NDArray[Any]]

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def block_of(quantization: Any) -> BlockShape | None:
    """Return the block shape if a `quantization_config` describes supported FP8 weights, otherwise None."""
    if not isinstance(quantization, dict) or str(quantization.get("quant_method")).lower() != "fp8":
        return None
    if quantization.get("fmt") not in (None, "e4m3", "float8_e4m3fn") or quantization.get("expert_dtype") not in (
        None,
        "fp8",
    ):
        return None
    sizes = quantization.get("weight_block_size")
    if not isinstance(sizes, list) or len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
        return None
    return sizes[0], sizes[1]


def scale_name(weight: str) -> str:
    return f"{weight}_scale_inv"


def scale_problem(
    name: str, tensors: Mapping[str, TensorInfo], block: BlockShape | None, *, stacked: bool = False
) -> str | None:
    """Return why the FP8 tensor `name` cannot be dequantized, or None. A `stacked` one has a first axis of experts."""
    shape, scale = tensors[name].shape, tensors.get(scale_name(name))
    if block is None:
        return f"{name} is FP8, but config.json has no quantization_config with a weight_block_size"
    if len(shape) != 2 + stacked:
        return f"{name} is FP8 of shape {list(shape)}, and only matrices have blocks"
    if scale is None:
        return f"{scale_name(name)} is missing"
    expected = [-(-size // step) for size, step in zip(shape, (1,) * stacked + block, strict=True)]
    if list(scale.shape) != expected:
        return f"{scale_name(name)} is {list(scale.shape)}, expected {expected} for blocks of {block[0]} x {block[1]}"
    if scale.dtype not in DTYPES:
        return f"{scale_name(name)} is {scale.dtype}, expected one of {', '.join(DTYPES)}"
    return None


def dequantize(
    codes: SliceReader, scales: SliceReader, shape: tuple[int, ...], block: BlockShape, index: tuple[slice, ...]
) -> NDArray[np.float32]:
    """Return a slice of an FP8 matrix in float32. Only that slice and the scales of its blocks are read."""
    slices = (*index, slice(None), slice(None))[:2]
    rows, columns = (np.arange(size)[part] // step for size, part, step in zip(shape, slices, block, strict=True))
    values = np.empty((len(rows), len(columns)), np.float32)
    if not values.size:
        return values
    top, left = int(rows.min()), int(columns.min())
    touched = scales((slice(top, int(rows.max()) + 1), slice(left, int(columns.max()) + 1))).astype(np.float32)
    stored, firsts = codes(slices).view(np.uint8), np.flatnonzero(np.diff(rows, prepend=-1)).tolist()
    # Process one row of blocks at a time, so that no temporary array is as large as the slice.
    for first, stop in zip(firsts, [*firsts[1:], len(rows)], strict=True):
        np.multiply(_VALUES.take(stored[first:stop]), touched[rows[first] - top, columns - left], values[first:stop])
    return values
