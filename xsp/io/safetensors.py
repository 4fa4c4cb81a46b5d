"""Read and write safetensors headers. A file consists of a length, a JSON header and the bytes of each tensor.

xsp streams tensors in both directions, so it handles the header itself. The safetensors package can only write
tensors that are all in memory at once, and its NumPy interface cannot read FP8 tensors.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from xsp.errors import InputError
from xsp.io.json import reject_lfs_pointer

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

DTYPES: Mapping[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
FP8, BYTES = "F8_E4M3", "U8"
READ_DTYPES: Mapping[str, np.dtype[Any]] = {**DTYPES, FP8: np.dtype(ml_dtypes.float8_e4m3fn)}
STORED_DTYPES: Mapping[str, np.dtype[Any]] = {**READ_DTYPES, BYTES: np.dtype(np.uint8)}
"""The dtypes of weights, and of the packed bytes of MXFP4."""

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the limit in the safetensors specification


@dataclass(frozen=True)
class TensorInfo:
    """The location of a tensor: bytes `start` to `end` of `path`. `dtype` is a safetensors name, such as BF16."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_header(path: Path) -> dict[str, TensorInfo]:
    """Return the location of each tensor in a file, after checking that the tensors fill the file exactly."""
    try:
        size, header = path.stat().st_size, _header_bytes(path)
        start = _LENGTH_BYTES + len(header)
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        tensors = {name: _tensor_info(path, name, entry, start) for name, entry in entries.items()}
        _check_filled(tensors, start, size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except _HeaderError as error:
        raise InputError(f"{path} is damaged: {error}. Download or copy it again.") from None
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged: its header cannot be read. Download or copy it again.") from None
    return tensors


def make_header(tensors: Mapping[str, tuple[tuple[int, ...], str, int]]) -> bytes:
    """Return the bytes that precede the tensor data, given each tensor's shape, dtype name and element size."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (shape, code, itemsize) in tensors.items():
        end = start + math.prod(shape) * itemsize
        entries[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # so that readers which map the file find aligned tensors
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


class _HeaderError(Exception):
    """A file is corrupt. The message gives the cause, but not the file's name."""


def _header_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(64)
        reject_lfs_pointer(path, start)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if length > _MAX_HEADER_BYTES:
            raise _HeaderError("it does not start with a safetensors header")
        file.seek(_LENGTH_BYTES)
        header = file.read(length)
    if len(start) < _LENGTH_BYTES or len(header) < length:
        raise _HeaderError("it is truncated inside its header")
    return header


def _tensor_info(path: Path, name: str, entry: Mapping[str, Any], base: int) -> TensorInfo:
    dtype, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)) or end < start:
        raise _HeaderError(f"{name} has an invalid shape or offset")
    if dtype in STORED_DTYPES and end - start != math.prod(shape) * STORED_DTYPES[dtype].itemsize:
        raise _HeaderError(f"{name} has {end - start} bytes, which does not match {dtype} with shape {list(shape)}")
    return TensorInfo(path, dtype, shape, base + start, base + end)


def _check_filled(tensors: Mapping[str, TensorInfo], start: int, size: int) -> None:
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != start:
            raise _HeaderError(f"{name} does not begin where the tensor before it ends")
        start = tensor.end
    if size != start:
        problem = "truncated" if size < start else "too long"
        raise _HeaderError(f"it is {problem}, with {size:,} bytes where its header describes {start:,}")
