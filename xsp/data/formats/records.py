"""Interpret the fields of a record as text, a chat or token ids, independently of the file format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xsp.data.formats.chat_formats import CHAT_FIELDS, PROMPTS, RESPONSES, TURN_LISTS, chat_field, chat_of
from xsp.data.formats.messages import TURN_KEYS, TurnError
from xsp.data.formats.objective_fields import StoredFields, read_fields, stored_names
from xsp.data.formats.pairs import PAIR_FIELDS, Continuation, pair_of
from xsp.data.formats.record_fields import Columns, RecordFields, check_characters
from xsp.data.formats.token_ids import (
    ROLLOUT_FIELDS,
    TOKEN_FIELDS,
    is_rollout,
    masks_of,
    rollout_document,
    token_documents,
)
from xsp.data.formats.unsupported import UNSUPPORTED_FIELDS, reject_bad_response, reject_media, reject_unsupported
from xsp.errors import InputError, unknown
from xsp.objectives.base import Field, Objective
from xsp.objectives.sft import DEFAULT
from xsp.tokenizer.chat_template import Chat

FIELDS = frozenset(("text", *CHAT_FIELDS, *TOKEN_FIELDS))
"""The fields that xsp can train on, which are the names that `data.columns` may map to."""
UNREAD = ...
"""The value of a field that the reader skipped, because it is not among `fields_read`."""


class RecordLocation(NamedTuple):
    """The position of a record in its file: a line number, or else a record number. The unused field is 0."""

    line: int
    record: int = 0

    def __str__(self) -> str:
        return f"line {self.line}" if self.line else f"record {self.record}"


Row = tuple[RecordLocation, dict[str, Any]]
Content = str | Chat | Continuation | list[int]
_Documents = Sequence[tuple[tuple[Content, list[int] | None], StoredFields]]


@dataclass(frozen=True)
class Example:
    """One document as it was read from its file, before tokenization."""

    location: RecordLocation
    content: Content
    """Text, messages, or token ids."""
    labels: list[int] | None = None
    warnings: Sequence[str] = ()
    """Complete sentences about this one record. They must not vary between records, because equal ones are counted."""
    unused: Sequence[str] = ()
    """The names of the fields that have a value and that xsp does not use."""
    fields: StoredFields = field(default_factory=dict)
    """The objective's fields."""


def fields_read(columns: Mapping[str, str | None], objective: Objective = DEFAULT) -> frozenset[str]:
    """Return the names of the fields whose values `examples_of` looks at. `columns` is `data.columns`."""
    _check_columns(columns, objective)
    known = _known_fields(objective) | UNSUPPORTED_FIELDS
    return known.difference(columns).union(name for name in columns if columns[name])


def examples_of(
    path: str, rows: Iterable[Row], columns: Mapping[str, str | None], objective: Objective = DEFAULT
) -> Iterator[Example]:
    """Validate the records of the file `path`, and yield their documents. A pair has two, and a packed record more."""
    _check_columns(columns, objective)
    wanted = objective.fields
    for location, fields in rows:
        try:
            record = RecordFields(fields, columns)
            documents = _documents(record, objective, wanted)
        except InputError as error:
            raise InputError(f"{path}, {location}{',' if isinstance(error, TurnError) else ':'} {error}") from None
        except RecursionError:
            raise InputError(f"{path}, {location}: a field of the record nests too deeply.") from None
        unused = record.unused()
        for (content, labels), stored in documents:
            yield Example(location, content, labels, record.warnings, unused, stored)


def _known_fields(objective: Objective) -> frozenset[str]:
    formats = PAIR_FIELDS if objective.pairs else ROLLOUT_FIELDS
    return FIELDS.union(formats, stored_names(objective.fields))


def _check_columns(columns: Columns, objective: Objective) -> None:
    fields = _known_fields(objective)
    for name, target in columns.items():
        # A name such as 'messages.speaker' is a key in each turn, unless a field really has a dot in its name.
        known = fields | TURN_KEYS if "." in name else fields
        if target is not None and target not in known:
            swapped = f" The file's name comes first, as in {{{target}: {name}}}." if name in fields else ""
            raise InputError(f"data.columns.{name}: {unknown('field', target, known)}{swapped}")


def _documents(record: RecordFields, objective: Objective, wanted: Mapping[str, Field]) -> _Documents:
    if objective.pairs:
        reject_media(record)
        sides, stored = pair_of(record), read_fields(record, wanted)
        return [(side, stored) for side in sides]
    stored = read_fields(record, wanted)
    if record.values.keys() == {"text"}:
        return [((_text(record, "text"), None), stored)]
    chat = chat_field(record)
    reject_unsupported(record)
    # Token ids come before text and chats, because preprocessing scripts often keep their input.
    documents: _Documents
    if "input_ids" in record:
        documents = token_documents(record, stored)
    elif is_rollout(record) and not (objective == DEFAULT and (chat or "text" in record)):
        if "advantages" in record and objective == DEFAULT:
            raise InputError(
                f"a record with {record.source('advantages')!r} is a rollout for objective.name=policy. To fine-tune "
                f"on it regardless, set {record.how_to_ignore('advantages')}."
            )
        documents = [rollout_document(record, stored)]
    else:
        documents = [((_written(record, chat, stored), None), stored)]
    reject_bad_response(record, chat)
    return documents


def _written(record: RecordFields, chat: str | None, stored: StoredFields) -> str | Chat:
    """Return the record's text or, if it has none, its chat."""
    text = record.values.get("text")
    is_text = text is not None and not (chat and isinstance(text, str) and not text.strip())
    main = "text" if is_text else chat
    if main is None:
        return _without_format(record)
    for name in [*record.present(["labels"]), *masks_of(record, stored)]:
        raise InputError(
            f"{record.source(name)!r} can only be used with 'input_ids', not with {record.source(main)!r}. "
            f"To ignore it, set {record.how_to_ignore(name)}."
        )
    if not is_text:
        record.take("text")
        return chat_of(record, main)
    for name in record.filled((*TURN_LISTS, *RESPONSES[:5]))[:1]:
        record.take(name)
        record.warnings.append(
            f"The record has both {record.source('text')!r} and {record.source(name)!r}, and only "
            f"{record.source('text')!r} is trained on, as plain text. To train on the chat, set "
            f"{record.how_to_ignore('text')}, or map it to 'input'."
        )
    return _text(record, "text")


def _text(record: RecordFields, name: str) -> str:
    if not isinstance(text := record.take(name), str):
        raise record.invalid(name, "a string")
    check_characters(name, text)
    return text


def _without_format(record: RecordFields) -> str:
    """Return the text of a record that matches no format, which is empty if the record is skipped, or reject it."""
    # These are the pretraining records of ms-swift and XTuner.
    if len(record.stored) == 1 and (lone := record.present(("response", "content"))):
        return _text(record, lone[0])
    if blank := _blank_field(record):
        record.warnings.append(f"The record is skipped, because {blank!r} is null or an empty cell.")
        return ""
    if "role" in record and "content" in record:
        raise InputError('this record is one message. A chat must be one object, as in {"messages": [...]}.')
    found = ", ".join(repr(name) for name in record.values)[:200] or "no field"
    if record.columns:
        missing = ", ".join(repr(name) for name, new in record.columns.items() if new and name not in record.stored)
        found += " after data.columns" + (
            f", which also maps {missing}, but the record has no such field" * bool(missing)
        )
    if prompts := record.present(PROMPTS):
        raise InputError(
            f"a record with {record.source(prompts[0])!r} needs 'output', 'response' or 'completion', and this one has "
            f"{found}. data.columns renames fields, as in {{reply: response}}. Prompts alone are data for "
            "reinforcement learning, which supervised fine-tuning cannot use."
        )
    raise InputError(
        "a record needs 'text', 'messages', 'conversations', a prompt and a response, or 'input_ids', and this one has "
        f"{found}. data.columns renames fields, as in {{body: text}} or {{ask: prompt, reply: completion}}."
    )


def _blank_field(record: RecordFields) -> str | None:
    """Return the null field that would give the record a format if it had a value."""
    names = {record.columns.get(name, name): name for name in record.stored}
    prompts, responses = ([name for name in group if name in names] for group in (PROMPTS, RESPONSES))
    pair = (responses if record.present(PROMPTS) else prompts) if prompts and responses else []
    return next((names[name] for name in (*pair, "text", *TURN_LISTS, "input_ids") if name in names), None)
