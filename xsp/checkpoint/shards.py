"""Write one rank's checkpoint shard, and read any slice of a tensor back, which reshards it for another layout.

A tensor in a rank's file is named like `mean/model.norm.weight/0:512`. The three parts are the kind of state, the
parameter's name, and the *box*: a range of indices for each axis of the unsharded tensor.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import numpy_dtype
from xsp.checkpoint.checksums import Checksums
from xsp.checkpoint.manifest import CorruptCheckpointError, Manifest
from xsp.errors import InputError
from xsp.hub.finite import NonFiniteError, is_finite
from xsp.hub.weights.reader import WeightReader
from xsp.io import progress
from xsp.io.safetensors import make_header
from xsp.io.threads import in_threads
from xsp.nn.parameter import ParamShard, Slices

WEIGHT, EXP_AVG, EXP_AVG_SQ = "weight", "mean", "square"
"""The stored names of the float32 master weights and of AdamW's exp_avg and exp_avg_sq."""

_THREAD_BYTES = 1 << 20
"""The smallest number of bytes for which a separate thread is worthwhile."""


class ShardWrite(NamedTuple):
    """A flat tensor to save: the range `run` of the flattened and concatenated parameter shards in `pieces`."""

    kind: str
    pieces: Sequence[ParamShard]
    run: range
    values: Callable[[], Sequence[NDArray[np.float32]]]
    """Returns the values in parts. It is called just before the write, so that one shard at a time is on the host."""
    dtype: str = "float32"
    """The dtype in which training uses the values. They must be finite in it."""


def write_rank_file(path: Path, writes: Sequence[ShardWrite]) -> str:
    """Write a rank's safetensors file, flush it to disk, and return its SHA-256. Reject non-finite values."""
    boxes = [dict(_boxes_of(write)) for write in writes]
    header = make_header({name: (shape, "F32", 4) for shapes in boxes for name, shape in shapes.items()})
    bodies = map(_body, writes, boxes)
    checksums = Checksums()
    with path.open("wb") as file:
        for data in chain([memoryview(header)], bodies):
            both: list[Callable[[], object]] = [partial(checksums.update, data), partial(progress.write, file, data)]
            in_threads(both, max_threads=data.nbytes // _THREAD_BYTES)
        file.flush()
        os.fsync(file.fileno())
    return checksums.finish(path)


def _body(write: ShardWrite, boxes: Mapping[str, tuple[int, ...]]) -> memoryview:
    """Return the bytes of a write's boxes, which exclude the padding after the last parameter."""
    parts, end = write.values(), 0
    values = parts[0].ravel() if len(parts) == 1 else np.concatenate(parts)
    for key, shape in boxes.items():
        start, end = end, end + math.prod(shape)
        if not is_finite(values[start:end], numpy_dtype(write.dtype)):
            name = key.partition("/")[2].rpartition("/")[0]
            subject = name if write.kind == WEIGHT else f"AdamW's state for {name}"
            raise NonFiniteError(f"{subject} has NaN or infinite values in {write.dtype}")
    return values[:end].data


def _boxes_of(write: ShardWrite) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the stored name and the shape of each box that the write covers."""
    start = 0
    for stored in (stored for piece in write.pieces for stored in piece.checkpoint_slices):
        full = tuple(range(part.start, part.stop) for part in stored.slices)
        for box in boxes_of_run(full, write.run.start - start, write.run.stop - start):
            ranges = ",".join(f"{part.start}:{part.stop}" for part in box)
            yield f"{write.kind}/{stored.name}/{ranges}", tuple(map(len, box))
        start += math.prod(map(len, full))


def boxes_of_run(box: Slices, start: int, stop: int) -> Iterator[Slices]:
    """Yield, in order, the few boxes that cover elements `start` to `stop` of the flattened `box`."""
    rows, *rest = box
    width = math.prod(map(len, rest))
    start, stop = max(start, 0), min(stop, len(rows) * width)
    while start < stop:
        row, offset = divmod(start, width)
        if not offset and (count := (stop - start) // width):
            yield (rows[row : row + count], *rest)
            start += count * width
        else:
            yield from ((rows[row : row + 1], *part) for part in boxes_of_run(tuple(rest), offset, stop - row * width))
            start = (row + 1) * width


class CheckpointReader:
    """Reads any slice of a saved tensor, from whichever rank files contain parts of it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._reader = WeightReader([folder / name for name in self.manifest.files], str(folder))
        self._parts: dict[tuple[str, str], list[tuple[str, list[range]]]] = defaultdict(list)
        for key in self._reader.shapes:
            kind, _, rest = key.partition("/")
            name, _, ranges = rest.rpartition("/")
            self._parts[kind, name].append((key, [range(*map(int, part.split(":"))) for part in ranges.split(",")]))

    def has(self, name: str) -> bool:
        """Return whether the checkpoint contains the weight `name`."""
        return (WEIGHT, name) in self._parts

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Reject a model with other shapes. A smaller tensor would otherwise silently load a slice of the saved one."""
        for name, shape in shapes.items():
            boxes = [box for _, box in self._parts.get((WEIGHT, name), ())]
            saved = [max(part.stop for part in axis) for axis in zip(*boxes, strict=True)]
            if saved != list(shape):
                found = f"its {name} is {saved}, not {list(shape)}" if boxes else f"it lacks {name}"
                frozen = " A checkpoint has only the trained weights, so model.freeze cannot change." * (not boxes)
                raise InputError(f"{self.folder} belongs to a different model: {found}.{frozen}")

    def read(self, kind: str, name: str, box: tuple[slice, ...]) -> NDArray[Any]:
        """Return the slice `box` of one kind of state of the parameter `name`."""
        values, filled = np.empty([part.stop - part.start for part in box], np.float32), 0
        for key, saved in self._parts.get((kind, name), ()):
            both = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, saved, strict=False)]
            if all(both) and len(saved) == len(box):
                part = self._reader.read(key, _within(both, saved))
                if part.shape == values.shape:
                    return part
                values[_within(both, box)] = part
                filled += part.size
        if filled != values.size:
            raise CorruptCheckpointError(f"{self.folder} belongs to a different model: it lacks some or all of {name}.")
        return values


def _within(inner: Sequence[range], outer: Sequence[range | slice]) -> tuple[slice, ...]:
    """Return the box `inner` relative to the start of the box `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
