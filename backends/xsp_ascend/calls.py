"""`Segments` as calls of CANN's packed attention: how they are split, and each call's mask mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from xsp.api.ops import Tensor
from xsp.layout.segments import Segments

MASK_SIZE = 2048

_UNLIMITED = 2**31 - 1


class SparseMode(IntEnum):
    FULL = 0
    CAUSAL = 3
    """From the bottom right, as is the band."""
    BAND = 4


@dataclass(frozen=True)
class AttentionCall:
    """What the forward and the backward operator both take beside their tensors, in the layout "TND"."""

    heads: int
    scale: float
    query_ends: list[int]
    """Cumulative, with no leading 0."""
    key_ends: list[int]
    mask: Tensor | None
    """Bool [2048, 2048], true above the diagonal. Without it CANN ignores the mode, and attention is full."""
    sparse_mode: int
    pre_tokens: int
    next_tokens: int


def band(segments: Segments) -> tuple[SparseMode, int, int]:
    """The sparse mode, and how many keys a query sees before and after its own. A limit that hides none is dropped."""
    queries, keys = (int(np.diff(bounds).max()) for bounds in (segments.query_bounds, segments.key_bounds))
    behind = keys if segments.behind is None else min(int(segments.behind), keys)
    ahead = queries if segments.ahead is None else min(int(segments.ahead), queries)
    if behind >= keys - 1 and ahead == 0:
        return SparseMode.CAUSAL, _UNLIMITED, 0
    if behind >= keys - 1 and ahead >= queries - 1:
        return SparseMode.FULL, _UNLIMITED, _UNLIMITED
    return SparseMode.BAND, behind, ahead


def batches(segments: Segments, documents: int, tokens: int) -> Iterator[tuple[list[int], list[int]]]:
    """The bounds of queries and keys for each call, of at most `documents` and `tokens`. No document may be longer."""
    both = np.unique(np.stack([segments.query_bounds, segments.key_bounds]), axis=1)  # CANN refuses empty documents.
    first = 0
    while first < both.shape[1] - 1:
        fitting = min(int(bounds.searchsorted(bounds[first] + tokens, "right")) - 1 for bounds in both)
        last = min(first + documents, fitting)
        queries, keys = both[:, first : last + 1].tolist()
        yield queries, keys
        first = last
