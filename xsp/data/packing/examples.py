"""Packing for objectives whose examples must stay whole: a rollout, or the two documents of a pair."""

import numpy as np

from xsp.config.schema import DataConfig
from xsp.data.packing.index import PackIndex, Tokens, cumulative
from xsp.data.packing.packing import (
    DocumentLengths,
    Packing,
    Selection,
    arrange,
    check_not_empty,
    kept_lengths,
    summary,
)
from xsp.errors import InputError
from xsp.formatting import counted
from xsp.layout.shard import IGNORE, Ints


def pack_examples(size: int, documents: DocumentLengths, data: DataConfig, seed: int, selected: Selection) -> Packing:
    """Pack the selected examples, each of which is `size` consecutive documents."""
    lengths = documents.lengths if selected is None else documents.lengths * selected
    noun, kept = "pair" if size == 2 else "document", kept_in_examples(lengths, size, data)
    stored, totals, kept_totals = (each.reshape(-1, size).sum(1) for each in (documents.lengths, lengths, kept))
    if len(overlong := np.flatnonzero(kept_totals > data.seq_len)):
        raise InputError(
            f"{documents.location(overlong[0] * size)}: this {noun} has {totals[overlong[0]]} tokens"
            f"{' in its two documents' * (size == 2)}, "
            f"and this objective needs each {noun} in one pack of data.seq_len={data.seq_len}. That is too short for "
            f"{counted(len(overlong), noun)}. Raise it to {totals.max()}, or set data.overlong to truncate or drop."
        )
    check_not_empty(documents, totals, kept_totals, data)
    whole = arrange(stored, kept_totals, data, seed)
    members = (np.searchsorted(cumulative(stored), whole.starts)[:, None] * size + np.arange(size)).ravel()
    pieces = PackIndex(
        cumulative(documents.lengths)[members],
        cumulative(kept[members]),
        np.zeros(len(members), np.bool_),
        whole.firsts * size,
    )
    return Packing(pieces, kept, summary(documents, totals, kept_totals, whole, data.seq_len, noun))


def kept_in_examples(lengths: Ints, size: int, data: DataConfig) -> Ints:
    """Return the number of tokens that each document keeps. Truncating a pair cuts its longer document first."""
    if size == 1 or data.overlong not in ("truncate", "drop"):
        return kept_lengths(lengths, data)
    chosen, rejected = lengths.reshape(-1, 2).T
    if data.overlong == "drop":
        return lengths * np.repeat(chosen + rejected <= data.seq_len, 2)
    chosen = np.minimum(chosen, np.maximum(data.seq_len - rejected, data.seq_len // 2))
    return np.stack([chosen, np.minimum(rejected, data.seq_len - chosen)], 1).ravel()


def check_truncation(documents: DocumentLengths, packing: Packing, targets: Tokens) -> None:
    """Reject the packs if truncation has left a document without a target. `targets` are those of the packs."""
    edges, numbers = packing.pieces.edges, np.searchsorted(cumulative(documents.lengths), packing.pieces.starts)
    cut = np.flatnonzero(np.diff(edges) < documents.lengths[numbers])
    if lost := [numbers[n] for n in cut if (targets[edges[n] : edges[n + 1]] == IGNORE).all()]:
        raise InputError(
            f"{documents.location(min(lost))}: data.overlong=truncate would remove a whole response, as it would for "
            f"{counted(len(lost), 'document')} in all. Raise data.seq_len, or set data.overlong=drop."
        )


def check_settings(data: DataConfig, *, pairs: bool) -> None:
    """Reject the settings that would split or merge the documents of such an objective."""
    conflicts = {
        "data.packing=stream": data.packing == "stream",
        "data.isolate_documents=false": not data.isolate_documents,
        "data.split_turns=true": data.split_turns,
        "data.train_on=all": pairs and data.train_on == "all",
    }
    if found := [setting for setting, is_set in conflicts.items() if is_set]:
        raise InputError(
            f"This objective scores each document as a whole, so it cannot be used with {' or '.join(found)}."
        )
