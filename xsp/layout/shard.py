"""Sharding a packed sequence across sp and tp ranks, with a contiguous or a zigzag (load-balanced) split."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from xsp.errors import unknown
from xsp.layout.dims import ParallelDims

IGNORE = -100
"""The label that the loss ignores, like `ignore_index` in torch."""

Ints = NDArray[np.int64]
TokenRanges = tuple[tuple[range, ...], ...]
"""For each rank of a group, the token ranges of the pack that the rank holds, in ascending order."""


class HasRank(Protocol):
    """The part of a mesh that sharding needs: the parallel degrees and the rank."""

    @property
    def dims(self) -> ParallelDims: ...
    @property
    def rank(self) -> int: ...
    def with_sp(self: "MeshT", degree: int) -> "MeshT": ...


MeshT = TypeVar("MeshT", bound=HasRank)
T = TypeVar("T")


def even_split(tokens: int, ranks: int) -> TokenRanges:
    """Assign one contiguous range to each rank. The lengths differ by at most 1."""
    edges = [-(-tokens * rank // ranks) for rank in range(ranks + 1)]
    return tuple((range(start, stop),) for start, stop in pairwise(edges))


def zigzag_split(tokens: int, ranks: int) -> TokenRanges:
    """Assign an early range and its mirrored late range to each rank, which balances causal attention."""
    sp_ranges, early, late = [], 0, tokens
    for (local,) in even_split(tokens, ranks):
        first, second = range(early, early + (len(local) + 1) // 2), range(late - len(local) // 2, late)
        sp_ranges.append((first, second) if first.stop < second.start else (range(first.start, second.stop),))
        early, late = first.stop, second.start
    return tuple(sp_ranges)


def targets_by_document(targets: Ints, cu_seqlens: Ints) -> Ints:
    """Return the number of tokens in each document that count towards the loss."""
    return np.diff(np.append(0, np.cumsum(targets != IGNORE))[cu_seqlens])


def indices_of(ranges: tuple[range, ...]) -> Ints:
    """Return the token indices in `ranges` as one array."""
    return np.concatenate([np.zeros(0, np.int64), *(np.arange(part.start, part.stop) for part in ranges)])


@dataclass(frozen=True, eq=False)
class Shard(Generic[MeshT]):
    """One rank's tokens of a pack, together with the layout of the full pack. A shard may have no tokens."""

    mesh: MeshT
    cu_seqlens: Ints
    """The document boundaries of the full pack."""
    sp_ranges: TokenRanges
    pack_fields: Mapping[str, NDArray[Any]] = field(repr=False)
    """The per-token fields of the full, unsharded pack."""
    tp_ranges: TokenRanges = ()
    """The token ranges of each rank in this tp group under `tp_sequence_parallel`. Otherwise it is empty."""
    empty: tuple[int, ...] = ()
    """The indices of the documents without tokens. See `Pack.empty`."""
    dropout_seed: int | None = None
    """The seed of this step's dropout, or None if dropout is off."""
    shared_cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    """A cache that this shard has in common with all shards derived from it. `cached` is per shard."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def indices(self) -> Ints:
        """The indices of this rank's tokens in the full pack."""
        axis, ranges = ("tp", self.tp_ranges) if self.tp_ranges else ("sp", self.sp_ranges)
        return indices_of(ranges[self.mesh.dims.index(axis, self.mesh.rank)])

    @property
    def tp_gathered(self) -> "Shard[MeshT]":
        """The shard of the entire tp group, which a rank holds between a column-parallel and a row-parallel linear."""
        return self.cached("tp_gathered", lambda: replace(self, tp_ranges=())) if self.tp_ranges else self

    @property
    def tp_sizes(self) -> list[int]:
        """The number of tokens on each rank of the tp group."""
        return [sum(map(len, ranges)) for ranges in self.tp_ranges]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return this rank's rows of a per-token field."""
        if name not in self.pack_fields:
            raise unknown("per-token field", name, self.pack_fields)
        return self.pack_fields[name][self.indices]

    @property
    def input_ids(self) -> Ints:
        return self["input_ids"]

    @property
    def targets(self) -> Ints:
        return self["targets"]

    @property
    def positions(self) -> Ints:
        return self["positions"]

    @property
    def document_count(self) -> int:
        """The number of documents in the full pack, including empty ones."""
        return len(self.cu_seqlens) - 1 + len(self.empty)

    @property
    def documents(self) -> Ints:
        """The document index of each of this rank's tokens."""
        numbers = np.delete(np.arange(self.document_count, dtype=np.int64), self.empty)
        return numbers[np.searchsorted(self.cu_seqlens, self.indices, "right") - 1]

    @property
    def pack_targets(self) -> int:
        """The number of tokens in the full pack that count towards the loss."""
        return int(np.count_nonzero(self.pack_fields["targets"] != IGNORE))

    def part(self, rows: range) -> "Shard[MeshT]":
        """Return the shard that keeps only the given local `rows` on each rank."""
        if not self.tp_ranges:
            return replace(self, sp_ranges=tuple(rows_of(ranges, rows) for ranges in self.sp_ranges))
        tp_ranges, local = (
            tuple(rows_of(ranges, rows) for ranges in self.tp_ranges),
            self.mesh.dims.index("sp", self.mesh.rank),
        )
        return replace(
            self,
            tp_ranges=tp_ranges,
            sp_ranges=(*self.sp_ranges[:local], sum(tp_ranges, ()), *self.sp_ranges[local + 1 :]),
        )

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make` once per `key`, so that all layers reuse a result such as an attention plan or a RoPE table."""
        if key not in self._cache:
            self._cache[key] = make()
        return cast(T, self._cache[key])

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make` once per `key` for this shard and all shards derived from it."""
        if key not in self.shared_cache:
            self.shared_cache[key] = make()
        return cast(T, self.shared_cache[key])


def rows_of(ranges: tuple[range, ...], rows: range) -> tuple[range, ...]:
    """Return the parts of `ranges` that `rows` selects, where `rows` indexes the concatenation of the ranges."""
    before = np.cumsum([0, *map(len, ranges)]).tolist()
    return tuple(part[max(rows.start - n, 0) : max(rows.stop - n, 0)] for part, n in zip(ranges, before, strict=False))
