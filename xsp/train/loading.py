"""Filling flat tensors with the first values of parameters, which are read from files or drawn at random."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Ops, Tensor
from xsp.nn.parameter import Parameter, Piece, Stored

Read = Callable[[Parameter, Stored], NDArray[Any]]
"""Gives a slice of a parameter's first values."""


def load_flat(ops: Ops, pieces: Sequence[Piece], read: Read, wanted: Sequence[tuple[range, str]]) -> list[Tensor]:
    """For each range and dtype, a new tensor of those elements of the `pieces`, laid end to end and padded with zeros.

    Ranges may overlap. No row is read that lies outside all of them.
    """
    if not ops.holds_values:
        return [ops.zeros([len(run)], dtype) for run, dtype in wanted]
    span = range(min(run.start for run, _ in wanted), max(run.stop for run, _ in wanted))
    values, start = np.zeros(len(span), np.float32), -span.start
    for piece in pieces:
        for at, part in piece.runs(partial(read, piece.parameter), range(-start, len(span) - start)):
            values[start + at :][: part.size] = part
        start += piece.size
    return [ops.cast(ops.from_numpy(values[run.start - span.start :][: len(run)]), dtype) for run, dtype in wanted]
