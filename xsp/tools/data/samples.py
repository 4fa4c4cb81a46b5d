"""The first documents of a job's data, as text in which the trained tokens are marked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xsp.data.cache.tokenize import TokenizedDocuments
from xsp.data.encode import Encoder, RecordEncoder
from xsp.data.megatron.index import IndexedDataset
from xsp.data.packing.examples import kept_in_examples
from xsp.data.packing.packing import held_out
from xsp.data.prepare import datasets_of, open_documents
from xsp.errors import InputError
from xsp.layout.shard import IGNORE, Ints
from xsp.run.data import DataPreparer

Decoder = Callable[[Sequence[int]], str]

_CONTEXT = 8
"""Tokens are decoded after this many earlier ones, because a decoder may strip a space from the start of its text."""


class Segment(NamedTuple):
    """Consecutive tokens that are all trained, or all masked."""

    text: str
    trained: bool


@dataclass(frozen=True)
class Sample:
    """One document, as the model will see it."""

    location: str
    segments: list[Segment]
    tokens: int
    targets: int
    note: str
    """What `data.overlong` or `data.eval_fraction` does to the document, if anything."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def trained(self) -> list[str]:
        return [segment.text for segment in self.segments if segment.trained]


def first_samples(preparer: DataPreparer, count: int) -> Iterator[Sample]:
    """Yield the first `count` documents or pairs of each dataset, without reading the rest of the files."""
    encoder = RecordEncoder(preparer.config.data, preparer.vocabulary, preparer.tokenizer, preparer.objective)
    size = preparer.objective.group_size
    for data in datasets_of(preparer.config.data) if count else ():
        with open_documents(data, encoder, limit=count) as documents:
            decode, held = _decoder(preparer.tokenizer), held_out(documents, data)
            lengths = documents.lengths[: count * size]
            kept = kept_in_examples(lengths, size, data).tolist()
            for number, (start, stop) in enumerate(pairwise([0, *lengths.cumsum().tolist()])):
                ids, targets = _tokens(documents, start, stop)
                is_held = held is not None and bool(held[number])
                side = (", chosen", ", rejected")[number % 2] if size == 2 else ""
                yield _sample(documents.location(number) + side, ids, targets, kept[number], decode, is_held)


def _tokens(documents: TokenizedDocuments | IndexedDataset, start: int, stop: int) -> tuple[Ints, Ints]:
    if isinstance(documents, IndexedDataset):
        ids = documents.tokens.map()[start:stop].astype(np.int64)
        return ids, np.append(ids[1:], IGNORE)
    ids, targets = documents.pairs(np.array([start]), np.array([stop - start])).astype(np.int64).T
    return ids, targets


def _sample(location: str, ids: Ints, targets: Ints, kept: int, decode: Decoder, is_held: bool) -> Sample:
    trained = np.append(False, targets[:-1] != IGNORE) & (np.arange(len(ids)) < (0 if is_held else kept))
    edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(ids)]
    segments = [Segment(_text_of(ids, start, stop, decode), bool(trained[start])) for start, stop in pairwise(edges)]
    notes = {
        "held out for validation": is_held,
        "dropped by data.overlong": not kept,
        f"truncated to {kept:,} tokens": 0 < kept < len(ids),
    }
    return Sample(location, segments, len(ids), int(trained.sum()), ", ".join(filter(notes.get, notes)))


def _text_of(ids: Ints, start: int, stop: int, decode: Decoder) -> str:
    """Return the text that `ids[start:stop]` adds. A character that spans tokens belongs to the last of them."""
    first = max(start - _CONTEXT, 0)
    before, through = (decode(ids[first:end].tolist()) for end in (start, stop))
    through = through if stop == len(ids) else _complete(through)
    return through[len(_complete(before)) :]


def _complete(text: str) -> str:
    """Remove the replacement character that a decoder puts in place of an incomplete last character."""
    return text.rstrip("\N{REPLACEMENT CHARACTER}")


def _decoder(tokenizer: Callable[[], Encoder]) -> Decoder:
    """Return the tokenizer's `decode`. Records of token ids need no tokenizer, and without one the ids are shown."""
    try:
        return getattr(tokenizer(), "decode", _numbers)
    except InputError:
        return _numbers


def _numbers(ids: Sequence[int]) -> str:
    return "".join(f"{number} " for number in ids)
