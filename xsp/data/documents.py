"""Records turned into token ids and targets, checked against the model's vocabulary."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from xsp.data.records import Record
from xsp.errors import InputError
from xsp.hub.chat import Chat, ChatEncoder
from xsp.layout.shard import IGNORE

Tokens = NDArray[np.int32]

_BATCH_SIZE = 500_000
"""Characters or ids to take at a time: enough to occupy a tokenizer's threads, and little memory."""
_RECORD_SIZE = 20
"""What a record costs beside its content, so that a batch of very short ones is not huge."""


class Encoder(Protocol):
    """One that has a chat format is also a `ChatEncoder`."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the ids could, and so finds them in the cache."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...


def tokenise(
    records: Iterable[Record], path: str, vocabulary: int, tokenizer: Callable[[], Encoder]
) -> Iterator[tuple[Record, list[int]]]:
    """Each record of a file with its ids. A chat has its labels too."""
    for record, ids in _with_ids(records, path, tokenizer):
        _check_vocabulary(record, ids, path, vocabulary)
        yield record, ids


def _with_ids(
    records: Iterable[Record], path: str, tokenizer: Callable[[], Encoder]
) -> Iterator[tuple[Record, list[int]]]:
    for batch in _batches(records):
        # An empty text gets no ids: its special tokens alone would teach the model to stop at once.
        texts = [record.content for record in batch if isinstance(record.content, str) and record.content]
        encoded = iter(tokenizer().encode(texts) if texts else ())
        for record in batch:
            if isinstance(record.content, str):
                yield record, next(encoded) if record.content else []
            elif isinstance(record.content, Chat):
                ids, labels = _encode_chat(record.content, tokenizer(), f"{path}, {record.place}")
                yield replace(record, labels=labels), ids
            else:
                yield record, record.content


def _encode_chat(chat: Chat, encoder: Encoder, place: str) -> tuple[list[int], list[int]]:
    if not isinstance(encoder, ChatEncoder):
        raise InputError(f"{place}: this record is a chat, and the tokenizer has no chat format.")
    try:
        return encoder.encode_chat(chat) if chat else ([], [])
    except InputError as error:
        raise InputError(f"{place}, {error}") from None


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.content) + _RECORD_SIZE
        # Chats are encoded one by one, so holding them back would only cost memory.
        if size >= _BATCH_SIZE or isinstance(record.content, Chat):
            yield batch
            batch, size = [], 0
    yield batch


def _check_vocabulary(record: Record, ids: list[int], path: str, vocabulary: int) -> None:
    labels = [label for label in record.labels or () if label != IGNORE]
    source = "'input_ids' holds the token id" if ids is record.content else "the tokenizer gives the token id"
    for values, what, hint in ((ids, source, ""), (labels, "'labels' holds", f" Only {IGNORE} is ignored.")):
        if values and not 0 <= min(values) <= max(values) < vocabulary:
            stray = next(value for value in values if not 0 <= value < vocabulary)
            raise InputError(
                f"{path}, {record.place}: {what} {stray}, which is outside the model's vocabulary "
                f"of {vocabulary} (0 to {vocabulary - 1}).{hint}"
            )
