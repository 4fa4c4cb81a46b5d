"""Turn a batch of records into documents: token ids, targets, and the warnings about those records."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from xsp.config.schema import DataConfig
from xsp.data.formats.lossy import reader_warnings
from xsp.data.formats.messages import is_generated
from xsp.data.formats.objective_fields import Floats, columns_of
from xsp.data.formats.pairs import Continuation
from xsp.data.formats.records import Content, Example, Row, examples_of
from xsp.data.turn_weights import encode_weighted
from xsp.data.warnings import RecordWarnings
from xsp.errors import InputError
from xsp.layout.shard import IGNORE
from xsp.objectives.base import Objective
from xsp.objectives.sft import DEFAULT
from xsp.tokenizer.chat_template import Chat, ChatEncoder, Message, is_trained
from xsp.tokenizer.hf import labels_after
from xsp.tokenizer.traits import REASONING_FIELDS

TABLE = np.dtype([("length", "i8"), ("has_labels", "i8"), ("line", "i8"), ("record", "i8"), ("hash", "i8")])
"""The columns of `EncodedBatch.table`, which has one row per document."""

_NO_RESPONSE = "The chat has no assistant response to train on, so it adds nothing to the loss."
_EMPTY_RESPONSE = "A response is empty, which teaches the model to stop at once."
_NO_LABEL = "Every token is masked, so the document adds nothing to the loss."
_NO_TEMPLATE = (
    "The pair is plain text, so as in TRL it does not get the model's chat template. To use the template, write the "
    "prompt as messages, or set data.columns.prompt=instruction."
)
_MASK_IGNORED = "The chat excludes a message from the loss, but data.train_on=all trains every token."


class Encoder(Protocol):
    """The tokenizer interface that the data pipeline needs. A tokenizer that supports chats is also a `ChatEncoder`."""

    @property
    def fingerprint(self) -> str:
        """A cache key that changes whenever the tokenizer could produce different ids."""

    def encode(self, texts: Sequence[str]) -> Sequence[Sequence[int]]: ...


class LazyTokenizer:
    """Loads a tokenizer at its first use. A pickled copy loads its own, so the tokenizer need not be picklable."""

    def __init__(self, load: Callable[[], Encoder]) -> None:
        self._load = load

    def __call__(self) -> Encoder:
        return self._loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTokenizer, (self._load,)

    @cached_property
    def _loaded(self) -> Encoder:
        return self._load()


@dataclass
class EncodedBatch:
    """The non-empty documents of some records of one file."""

    pairs: list[bytes] = field(default_factory=list)
    """For each document, the id and the target of each token, as int32."""
    columns: dict[int, dict[str, Floats]] = field(default_factory=dict)
    """The objective's fields, by the index of the document."""
    table: "array[int]" = field(default_factory=lambda: array("q"))
    empty_count: int = 0
    has_chats: bool = False
    warnings: RecordWarnings = field(default_factory=RecordWarnings)


@dataclass(frozen=True)
class RecordEncoder:
    """Encodes records as the `data` section of a config asks."""

    data: DataConfig
    vocabulary: int
    tokenizer: Callable[[], Encoder]
    objective: Objective = DEFAULT

    @property
    def cache_key(self) -> tuple[Any, ...]:
        """Everything besides the files and the tokenizer that the result depends on."""
        needs = type(self.objective).__qualname__, self.objective.pairs, sorted(self.objective.fields.items())
        return self.vocabulary, sorted(self.data.columns.items()), self.data.train_on, self.data.split_turns, needs

    def __call__(self, path: str, rows: Sequence[Row]) -> EncodedBatch:
        batch, examples = EncodedBatch(), list(examples_of(path, rows, self.data.columns, self.objective))
        for location, fields in rows:
            batch.warnings.add(location, reader_warnings(fields))
        # An empty text gets no ids: its special tokens alone would teach the model to stop at once.
        texts = [example.content for example in examples if isinstance(example.content, str) and example.content]
        encoded = iter(self.tokenizer().encode(texts) if texts else ())
        for example in examples:
            batch.warnings.add(example.location, example.warnings, example.unused)
            if not example.content:
                batch.empty_count += 1
            elif isinstance(example.content, Chat):
                self._add_chat(batch, example, example.content, path)
            elif isinstance(example.content, Continuation):
                self._add_continuation(batch, example, example.content, path)
            elif isinstance(example.content, str):
                ids = next(encoded)
                if text_warnings := getattr(self.tokenizer(), "text_warnings", None):
                    batch.warnings.add(example.location, text_warnings(ids))
                self._add(batch, example, ids, None, path)
            else:
                if example.labels is not None and not _has_target(example.labels):
                    batch.warnings.add(example.location, [_NO_LABEL])
                self._add(batch, example, example.content, example.labels, path)
        if self.objective.pairs:  # Equal hashes keep a pair on one side of `data.eval_fraction`.
            hashes = np.frombuffer(batch.table, TABLE)["hash"]
            hashes[1::2] = hashes[::2]
        return batch

    def _add_continuation(self, batch: EncodedBatch, example: Example, text: Continuation, path: str) -> None:
        encoder = self.tokenizer()
        prompt, ids = encoder.encode([text.prompt, text.prompt + text.response])
        batch.warnings.add(example.location, [_NO_TEMPLATE] * getattr(encoder, "has_template", False))
        self._add(batch, example, ids, labels_after(prompt, ids).tolist(), path)

    def _add_chat(self, batch: EncodedBatch, example: Example, chat: Chat, path: str) -> None:
        encoder, batch.has_chats = self.tokenizer(), True
        if not isinstance(encoder, ChatEncoder):
            raise InputError(
                f"{path}, {example.location}: this record is a chat, and the tokenizer has no chat format."
            )
        for part in _chats_to_train(chat, self.data):
            try:
                (ids, labels, warnings), weights = encode_weighted(encoder, part)
            except InputError as error:
                raise InputError(f"{path}, {example.location}, {error}") from None
            if any(map(_is_empty_response, part.messages)):
                warnings = [*warnings, _EMPTY_RESPONSE]
            if self.data.train_on == "all":
                labels, warnings = ids, [*warnings, *[_MASK_IGNORED] * (not all(map(is_trained, part.messages)))]
            batch.warnings.add(example.location, [*warnings, *[_NO_RESPONSE] * (not _has_target(labels))])
            self._add(batch, example, ids, labels, path, weights)

    def _add(
        self,
        batch: EncodedBatch,
        example: Example,
        ids: Sequence[int],
        labels: Sequence[int] | None,
        path: str,
        turn_weights: Floats | None = None,
    ) -> None:
        if not len(ids):
            batch.empty_count += 1
            return
        if ids is example.content:  # The integers of a file may be too large for an array.
            self._check_vocabulary(example, ids, path)
        pairs = np.empty((len(ids), 2), np.int32)
        pairs[:, 0], pairs[-1, 1] = ids, IGNORE
        if pairs[:, 0].max() >= self.vocabulary or pairs[:, 0].min() < 0:
            self._check_vocabulary(example, ids, path)
        pairs[:-1, 1] = pairs[1:, 0] if labels is None else labels[1:]
        has_labels = labels is not None
        if example.fields or turn_weights is not None:
            try:
                columns, has_target = columns_of(
                    example.fields, turn_weights, pairs[:, 1] != IGNORE, self.objective, self.vocabulary
                )
            except InputError as error:
                raise InputError(f"{path}, {example.location}: {error}") from None
            has_labels |= bool((pairs[~has_target, 1] != IGNORE).any())
            batch.warnings.add(example.location, [_NO_LABEL] * (has_labels and not has_target.any()))
            pairs[~has_target, 1], batch.columns[len(batch.pairs)] = IGNORE, columns
        batch.pairs.append(pairs.tobytes())
        batch.table.extend((len(ids), has_labels, *example.location, _content_hash(example.content)))

    def _check_vocabulary(self, example: Example, ids: Sequence[int], path: str) -> None:
        labels, size = [label for label in example.labels or () if label != IGNORE], self.vocabulary
        source = (
            "'input_ids' contains the token id" if ids is example.content else "the tokenizer produced the token id"
        )
        for values, what, hint in ((ids, source, ""), (labels, "'labels' contains", f" Only {IGNORE} is ignored.")):
            if len(values) and not 0 <= min(values) <= max(values) < size:
                invalid = next(value for value in values if not 0 <= value < size)
                raise InputError(
                    f"{path}, {example.location}: {what} {invalid}, which is outside the model's vocabulary "
                    f"of {size} (0 to {size - 1}).{hint}"
                )


def record_hash(content: bytes) -> int:
    """Return the 63-bit hash that decides whether a record is held out. Changing it would change users' splits."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little") >> 1


def _content_hash(content: Content) -> int:
    """Hash what a record says, so that neither its file format nor the tokenizer affects the result."""
    if isinstance(content, Chat):
        said = [(message.get("role"), message.get("content") or "") for message in content.messages]
        return record_hash(json.dumps(said, default=str).encode())
    if isinstance(content, Continuation):
        content = content.prompt + content.response
    return record_hash(content.encode() if isinstance(content, str) else np.array(content, "<i4").tobytes())


def _is_empty_response(message: Message) -> bool:
    if message["role"] != "assistant" or not is_trained(message):
        return False
    return not any(message.get(name) for name in ("content", "tool_calls", *REASONING_FIELDS))


def _has_target(labels: Sequence[int]) -> bool:
    return any(labels[position] != IGNORE for position in range(len(labels) - 1, 0, -1))


def _chats_to_train(chat: Chat, data: DataConfig) -> Iterator[Chat]:
    """Apply `data.train_on=last` and `data.split_turns`, which work by masking responses and cutting the chat."""
    messages = chat.messages
    responses = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
    wanted = [
        index for index in (responses[-1:] if data.train_on == "last" else responses) if is_trained(messages[index])
    ]
    if data.train_on != "last" and not (data.split_turns and wanted):
        yield chat
        return
    masked = [message | {"loss": False} if is_generated(message) else message for message in messages]
    for index in wanted:
        rest = [] if data.split_turns else masked[index + 1 :]
        yield replace(chat, messages=[*masked[:index], messages[index], *rest])
    if not wanted:
        yield replace(chat, messages=masked)
