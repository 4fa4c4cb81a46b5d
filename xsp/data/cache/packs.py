"""The cache of packs: tokenized documents, rearranged into the order in which the packs contain them."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from xsp.data.cache.store import Write, entry_name, open_or_create
from xsp.data.cache.tokenize import TokenizedDocuments
from xsp.data.formats.objective_fields import Floats
from xsp.data.packing.index import PackIndex, Tokens
from xsp.layout.shard import IGNORE, Ints

_CHUNK_TOKENS = 1 << 17


class CachedPacks(NamedTuple):
    """The concatenated tokens and targets of all packs, the number of targets per pack, and the data digest."""

    input_ids: Tokens
    targets: Tokens
    target_counts: Ints
    digest: str
    extras: dict[str, Floats]
    """The objective's fields, with a row for each token."""


def cache_packs(documents: TokenizedDocuments, pieces: PackIndex, bounds: Ints, first_bounds: Ints) -> CachedPacks:
    """Return the memory-mapped packs, and write them to the cache if necessary."""
    # The key is a hash of the pack index itself, so no packing setting can be missing from it.
    arrays = (*vars(pieces).values(), bounds, first_bounds)
    layout = [hashlib.sha256(array.data).hexdigest() for array in arrays]
    name = documents.entry.name and entry_name("packs", documents.entry.name, layout)
    entry, count = open_or_create(name, partial(_write, documents, pieces, bounds, first_bounds)), int(pieces.edges[-1])
    with entry.file:
        extras, offset = {}, 8 * (count + pieces.pack_count)
        for field, column in documents.columns.items():
            extras[field] = entry.map(np.float32, offset, count * column.row_bytes // 4).reshape(count, *column.shape)
            offset += count * column.row_bytes
        return CachedPacks(
            entry.map(np.int32, 0, count),
            entry.map(np.int32, 4 * count, count),
            np.array(entry.map(np.int64, 8 * count, pieces.pack_count)),
            entry.metadata["digest"],
            extras,
        )


def _write(
    documents: TokenizedDocuments, pieces: PackIndex, bounds: Ints, first_bounds: Ints, write: Write
) -> dict[str, Any]:
    # Run folders and parity records store this digest, so it must not change: the four lengths, then the four arrays.
    count = int(pieces.edges[-1])
    digest = hashlib.sha256(repr([count, count, len(bounds), len(first_bounds)]).encode())
    target_counts = []
    for column in (0, 1):
        for pairs, starts in _pack_chunks(documents, pieces):
            tokens = pairs[:, column].tobytes()
            digest.update(tokens)
            write(tokens)
            if column:
                target_counts.append(np.add.reduceat(pairs[:, column] != IGNORE, starts, dtype=np.int64))
    digest.update(bounds.data)
    digest.update(first_bounds.data)
    write(np.concatenate(target_counts).tobytes())
    for name, field in documents.columns.items():
        digest.update(name.encode())
        for low, high in _chunks(pieces):
            own = slice(pieces.firsts[low], pieces.firsts[high])
            rows = documents.rows(
                pieces.starts[own], np.diff(pieces.edges[own.start : own.stop + 1]), field.offset, field.row_bytes
            )
            digest.update(rows)
            write(memoryview(rows))
    return {"digest": digest.hexdigest()}


def _pack_chunks(documents: TokenizedDocuments, pieces: PackIndex) -> Iterator[tuple[Tokens, Ints]]:
    """Yield the (id, target) pairs of a few packs at a time, and the offset of each of those packs."""
    pack_edges = pieces.edges[pieces.firsts]
    for first, last in _chunks(pieces):
        low, high = pieces.firsts[first], pieces.firsts[last]
        edges = pieces.edges[low : high + 1] - pieces.edges[low]
        pairs = documents.pairs(pieces.starts[low:high], np.diff(edges))
        pairs[edges[1:][~pieces.continues[low:high]] - 1, 1] = IGNORE
        yield pairs, pack_edges[first:last] - pack_edges[first]


def _chunks(pieces: PackIndex) -> Iterator[tuple[int, int]]:
    """Yield ranges of packs that have about `_CHUNK_TOKENS` tokens."""
    cuts = np.searchsorted(pieces.edges[pieces.firsts], np.arange(0, pieces.edges[-1], _CHUNK_TOKENS))
    return pairwise(sorted({*cuts.tolist(), pieces.pack_count}))
