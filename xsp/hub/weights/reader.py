"""Reading of tensor slices from safetensors files, so that each rank reads only its own shard."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.formatting import abridged
from xsp.hub.weights.fp8 import BlockShape, dequantize, scale_name, scale_problem
from xsp.io import progress
from xsp.io.json import read_json_object
from xsp.io.safetensors import DTYPES, FP8, READ_DTYPES, STORED_DTYPES, TensorInfo, read_header

_WINDOW_BYTES = 16 << 20
_MAX_LISTED = 5


def indexed_files(index: Path) -> list[str]:
    """Return the shard files that an index names, relative to its folder."""
    weight_map = read_json_object(index).get("weight_map")
    if (
        not isinstance(weight_map, dict)
        or not weight_map
        or not all(isinstance(name, str) for name in weight_map.values())
    ):
        raise InputError(f"{index} has no weight_map from tensor names to file names.")
    names = sorted(set(weight_map.values()))
    for name in names:
        # Check the name without resolving it, because files in the Hub cache are symlinks that point out of their
        # folder. PureWindowsPath recognizes both kinds of slash.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts or "\0" in name:
            raise InputError(f"{index} names {name!r}, which is outside its folder.")
    return names


class WeightReader:
    """The tensors in a set of safetensors files. It reads all headers up front, and keeps no file open.

    `block` is the block shape of FP8 matrices.
    """

    def __init__(self, files: Sequence[Path], origin: str, block: BlockShape | None = None) -> None:
        self._origin, self._block = origin, block
        self._stored: dict[str, TensorInfo] = {}
        for path in files:
            for name, tensor in read_header(path).items():
                if name in self._stored:
                    raise InputError(f"{name} is stored twice, in {self._stored[name].path} and in {path}.")
                self._stored[name] = tensor
        self.shapes: dict[str, tuple[int, ...]] = {name: tensor.shape for name, tensor in self._stored.items()}
        self._mean_rows: dict[str, NDArray[Any]] = {}

    def resize(self, name: str, rows: int) -> None:
        """Give a matrix another number of rows. A new row is the mean of the stored ones, as in transformers."""
        self.shapes[name] = (rows, *self.shapes[name][1:])

    def read(self, name: str, index: tuple[slice, ...] = ()) -> NDArray[Any]:
        """Return `tensor[index]` as a new contiguous array in the stored dtype. FP8 is dequantized to float32."""
        if name not in self._stored:
            raise InputError(f"{self._origin} has no tensor {name}.")
        if self.shapes[name] == self._stored[name].shape:
            return self._read_stored(name, index)
        wanted, *columns = index or (slice(None),)
        rows, stored = range(self.shapes[name][0])[wanted], self._stored[name].shape[0]
        old = self._read_stored(name, (slice(min(rows.start, stored), min(rows.stop, stored)), *columns))
        if len(old) == len(rows):
            return old
        return np.concatenate([old, np.tile(self._mean_row(name)[tuple(columns)], (len(rows) - len(old), 1))])

    def _mean_row(self, name: str) -> NDArray[Any]:
        """Average the stored rows in fixed windows, so that it takes little memory and is the same on every rank."""
        if name not in self._mean_rows:
            rows, width = self._stored[name].shape
            total, step = np.zeros(width), max(1, _WINDOW_BYTES // (8 * width))
            for start in range(0, rows, step):
                window = self._read_stored(name, (slice(start, start + step),))
                total += window.astype(np.float64).sum(0)
            self._mean_rows[name] = (total / rows).astype(window.dtype)
        return self._mean_rows[name]

    def _read_stored(self, name: str, index: tuple[slice, ...]) -> NDArray[Any]:
        tensor = self._stored[name]
        if tensor.dtype not in READ_DTYPES:
            raise InputError(f"{self._origin}: {name} is {tensor.dtype}, and xsp reads {', '.join(DTYPES)}.")
        if tensor.dtype == FP8 and (problem := scale_problem(name, self._stored, self._block)):
            raise InputError(f"{self._origin}: {problem}.")
        try:
            return self._decode(name, index)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {name} from {tensor.path}, which may have changed: {error}.") from None

    def _decode(self, name: str, index: tuple[slice, ...]) -> NDArray[Any]:
        tensor = self._stored[name]
        if tensor.dtype == FP8 and self._block:
            codes, scales = partial(read_part, tensor), partial(read_part, self._stored[scale_name(name)])
            return dequantize(codes, scales, tensor.shape, self._block, index)
        return read_part(tensor, index)

    def check(self, wanted: Mapping[str, tuple[int, ...]], is_ignored: Callable[[str], bool]) -> None:
        """Reject the checkpoint unless it has all `wanted` tensors, and no others except those that `is_ignored`."""
        found = {name: self._stored[name] for name in wanted if name in self._stored}
        quantized = [name for name, tensor in self._stored.items() if tensor.dtype == FP8]
        scales = set(map(scale_name, quantized))
        problems = {
            "Missing": [name for name in wanted if name not in found],
            "Wrong shape": [
                f"{name} is {list(tensor.shape)}, expected {list(wanted[name])}"
                for name, tensor in found.items()
                if self.shapes[name] != tuple(wanted[name])
            ],
            f"Not {', '.join(DTYPES)}": [
                f"{name} is {tensor.dtype}" for name, tensor in found.items() if tensor.dtype not in READ_DTYPES
            ],
            "Cannot be dequantized": [
                problem
                for name in quantized
                if name in found and (problem := scale_problem(name, self._stored, self._block))
            ],
            "Stored, but not part of the model": [
                name for name in self._stored if name not in wanted and name not in scales and not is_ignored(name)
            ],
        }
        lines = [f"  {problem}: {abridged(items, _MAX_LISTED, '; ')}." for problem, items in problems.items() if items]
        if lines:
            raise InputError("\n".join([f"The weights of {self._origin} do not fit its settings.", *lines]))


def read_part(tensor: TensorInfo, index: tuple[slice, ...]) -> NDArray[Any]:
    """Return `tensor[index]` in its stored dtype."""
    dtype = STORED_DTYPES[tensor.dtype]
    bits = np.dtype(f"u{dtype.itemsize}")  # NumPy copies its built-in types faster than bfloat16.
    part = np.empty(np.broadcast_to(False, tensor.shape)[index].shape, bits)
    if not part.size:
        return part.view(dtype)
    if (first := _contiguous_offset(tensor.shape, index)) is not None:
        with tensor.path.open("rb") as file:
            file.seek(tensor.start + first * bits.itemsize)
            if file.readinto(part.data) < part.nbytes:
                raise ValueError("it is truncated")
    else:
        step = max(1, _WINDOW_BYTES // (math.prod(tensor.shape[1:]) * bits.itemsize))
        for start in range(0, len(part), step):
            # Pages count as resident memory until they are unmapped, so the file is mapped again for each window.
            mapped = np.memmap(tensor.path, bits, "r", tensor.start, tensor.shape)
            part[start : start + step] = mapped[index][start : start + step]
    progress.mark()
    return part.view(dtype)


def _contiguous_offset(shape: tuple[int, ...], index: tuple[slice, ...]) -> int | None:
    """Return the slice's offset in the flattened tensor if it is a contiguous range of full rows, otherwise None."""
    if not index:
        return 0
    rows, *others = (range(size)[part] for size, part in zip(shape, index, strict=False))
    full_rows = all(part == range(size) for part, size in zip(others, shape[1:], strict=False))
    return rows.start * math.prod(shape[1:]) if full_rows and rows.step == 1 else None
