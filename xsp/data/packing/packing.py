"""Sequence packing: split, truncate or drop overlong documents, shuffle them, and group them into packs."""

from array import array
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from xsp.config.schema import DataConfig
from xsp.data.packing import bins
from xsp.data.packing.index import PackIndex, concat_ranges, cumulative
from xsp.data.sampler import PACKING, permutation
from xsp.errors import InputError
from xsp.formatting import counted
from xsp.layout.shard import IGNORE, Ints

Selection = NDArray[np.bool_] | None
"""Whether to use each document. None selects all."""


class Packing(NamedTuple):
    """The result of packing one dataset."""

    pieces: PackIndex
    kept: Ints
    """The number of tokens of each document that are in the packs."""
    summary: str


class DocumentLengths(Protocol):
    """What packing needs to know about a dataset's documents, which are stored consecutively and are not empty."""

    @property
    def lengths(self) -> Ints: ...

    @property
    def has_labels(self) -> NDArray[np.bool_]: ...

    @property
    def empty_count(self) -> int:
        """The number of empty documents that were skipped."""

    def hashes(self) -> Ints:
        """Return the `record_hash` of each document's record."""

    def location(self, document: int) -> str:
        """Return the document's file and its position in that file, for a message."""


def held_out(documents: DocumentLengths, data: DataConfig) -> Selection:
    """Return whether `data.eval_fraction` holds each document out, or None if it is not set."""
    return documents.hashes() < data.eval_fraction * 2.0**63 if data.eval_fraction else None


def pack_documents(documents: DocumentLengths, data: DataConfig, seed: int, selected: Selection = None) -> Packing:
    """Pack the selected documents of one dataset."""
    lengths = documents.lengths if selected is None else documents.lengths * selected
    _check_overlong(documents, lengths, data)
    kept = kept_lengths(lengths, data)
    check_not_empty(documents, lengths, kept, data)
    pieces = arrange(documents.lengths, kept, data, seed)
    return Packing(pieces, kept, summary(documents, lengths, kept, pieces, data.seq_len))


def no_target_error(data: DataConfig, *, labels: bool) -> InputError:
    """Return the error for a dataset without any target. `labels` says whether its format supports labels."""
    masked = f", has only {IGNORE} after its first label or is a chat with no response" if labels else ""
    lost = f", or data.overlong={data.overlong} removed the rest" if data.overlong in ("truncate", "drop") else ""
    return InputError(
        f"{data.name}: no token has a target, so there is nothing to train on. "
        f"Each document is one token long{masked}{lost}."
    )


def kept_lengths(lengths: Ints, data: DataConfig) -> Ints:
    """Return the number of tokens that each document keeps under `data.overlong`."""
    kept = {"truncate": data.seq_len, "drop": 0}.get(data.overlong)
    return lengths if kept is None else np.where(lengths > data.seq_len, kept, lengths)


def arrange(lengths: Ints, kept: Ints, data: DataConfig, seed: int) -> PackIndex:
    """Pack the first `kept` tokens of each document, as `data.packing` specifies."""
    starts, edges = _packing_order(lengths, kept, seed if data.shuffle else None)
    if data.packing == "stream":
        windows = np.append(np.arange(0, edges[-1], data.seq_len), edges[-1])
        pieces = _split(starts, edges, windows)
        return replace(pieces, firsts=np.searchsorted(pieces.edges, windows))
    pieces = _split(starts, edges, _split_positions(edges, data.seq_len))
    if data.packing == "none":
        return pieces
    members, sizes = array("q"), array("q")
    for pack in (bins.tight if data.shuffle else bins.in_order)(pieces.lengths.data, data.seq_len):
        members.extend(pack)
        sizes.append(len(pack))
    return pieces.regrouped(np.asarray(members, np.int64), np.asarray(sizes, np.int64))


def _packing_order(lengths: Ints, kept: Ints, seed: int | None) -> tuple[Ints, Ints]:
    """Return the source offsets and the cumulative lengths of the kept documents, shuffled if there is a seed."""
    order = np.arange(len(kept)) if seed is None else permutation(len(kept), seed, PACKING)
    if not kept.all():
        order = order[kept[order] > 0]
    return cumulative(lengths)[order], cumulative(kept[order])


def _split_positions(edges: Ints, seq_len: int) -> Ints:
    """Return a position every `seq_len` tokens from the start of each document."""
    counts = (np.diff(edges) - 1) // seq_len
    return np.repeat(edges[:-1], counts) + seq_len * concat_ranges(np.ones_like(counts), counts)


def _split(starts: Ints, edges: Ints, positions: Ints) -> PackIndex:
    """Split the documents at these sorted positions. Return an index with one piece per pack."""
    after = np.searchsorted(edges, positions)
    inside = edges[after] != positions
    after, positions = after[inside], positions[inside]
    continues = np.insert(np.zeros(len(starts), np.bool_), after - 1, True)
    starts = np.insert(starts, after, starts[after - 1] + positions - edges[after - 1])
    return PackIndex(starts, np.insert(edges, after, positions), continues, np.arange(len(starts) + 1, dtype=np.int64))


def _check_overlong(documents: DocumentLengths, lengths: Ints, data: DataConfig) -> None:
    if data.overlong not in ("error", "auto"):
        return
    kind, rejected = ("document", True) if data.overlong == "error" else ("labelled document", documents.has_labels)
    overlong = np.flatnonzero((lengths > data.seq_len) & rejected)
    if not len(overlong):
        return
    first = overlong[0]
    others = {1: "", 2: ", as does 1 more"}.get(len(overlong), f", as do {len(overlong) - 1:,} more")
    raise InputError(
        f"{documents.location(first)}: this {kind} of {documents.lengths[first]} tokens exceeds "
        f"data.seq_len={data.seq_len}{others}. Raise data.seq_len to {documents.lengths[overlong].max()}, "
        "or set data.overlong to truncate, drop or split."
    )


def check_not_empty(documents: DocumentLengths, lengths: Ints, kept: Ints, data: DataConfig) -> None:
    if not len(kept):
        cause = "every record is empty" if documents.empty_count else "the file is empty"
        raise InputError(f"{data.name}: {cause}, so there is nothing to train on.")
    if not lengths.any():
        raise InputError(f"{data.name}: data.eval_fraction holds out every document, so there is nothing to train on.")
    if not kept.any():
        raise InputError(
            f"{data.name}: data.overlong=drop leaves nothing to train on. "
            f"The shortest document has {lengths[lengths > 0].min()} tokens, and data.seq_len is {data.seq_len}."
        )


def summary(
    documents: DocumentLengths, lengths: Ints, kept: Ints, pieces: PackIndex, seq_len: int, noun: str = "document"
) -> str:
    tokens, packs = int(kept.sum()), pieces.pack_count
    split = np.searchsorted(cumulative(documents.lengths), np.sort(pieces.starts[pieces.continues]), side="right")
    changes = {
        "split": np.count_nonzero(np.diff(split, prepend=0)),
        "truncated": np.count_nonzero((kept > 0) & (kept < lengths)),
        "dropped": np.count_nonzero((kept == 0) & (lengths > 0)),
        "empty skipped": documents.empty_count,
    }
    count = int(np.count_nonzero(lengths)) + documents.empty_count
    changed = ", ".join(f"{count:,} {change}" for change, count in changes.items() if count) or "none split or dropped"
    return (
        f"{counted(count, noun)} ({changed}), {counted(tokens, 'token')}, "
        f"{counted(packs, 'pack')} of up to {seq_len:,} ({tokens / (packs * seq_len):.1%} full)"
    )
