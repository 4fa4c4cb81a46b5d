"""Read the numbers that an objective needs from a record, such as advantages, and line them up with the targets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.data.formats.record_fields import RecordFields
from xsp.errors import InputError
from xsp.objectives.base import LOSS_WEIGHTS, Field, Objective

Floats = NDArray[np.float32]


class StoredField(NamedTuple):
    """A field as its record has it: a number, or an array with a row for each token or for each target."""

    source: str
    """The field's name in the file."""
    values: Floats


StoredFields = Mapping[str, StoredField]


def stored_names(fields: Mapping[str, Field]) -> list[str]:
    return [each for name, field in fields.items() for each in (name, *field.aliases)]


def read_fields(record: RecordFields, fields: Mapping[str, Field]) -> StoredFields:
    """Return those of the `fields` that the record has, by the objective's names for them."""
    found = {}
    for name, field in fields.items():
        if present := record.filled((name, *field.aliases)):
            if len(present) > 1:
                first, second = map(record.source, present[:2])
                raise InputError(f"{first!r} and {second!r} mean the same. Set {record.how_to_ignore(present[1])}.")
            found[name] = StoredField(record.source(present[0]), _numbers(record, present[0], field))
        elif field.default is None:
            raise InputError(
                f"this objective needs {name!r} in each record, and it cannot be empty, null or NaN. data.columns "
                f"renames a field, as in {{mine: {name}}}."
            )
    return found


def _numbers(record: RecordFields, name: str, field: Field) -> Floats:
    value: Any = record.structure(name)
    if field.width and isinstance(value, list):  # Inference servers give null for the first token.
        value = [[None] * field.width if row is None else row for row in value]
    dimensions, expected = (0, 1), "a number or a list of numbers"
    if field.width:
        dimensions, expected = (2, 2), f"a list with {field.width} numbers for each token or each target"
    elif field.per != "any":
        dimensions, expected = ((0, 0), "a number") if field.per == "document" else ((1, 1), "a list of numbers")
    try:
        with np.errstate(over="ignore"):
            values: Floats = np.array(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        raise record.invalid(name, expected) from None
    if values.ndim not in dimensions or (field.width and values.shape[1] != field.width):
        raise record.invalid(name, expected)
    return values


def for_span(stored: StoredFields, length: int, span: range, offset: int = 0) -> StoredFields:
    """Return the fields of the tokens `span` of a record with `length` tokens, if `offset` more come before those."""

    def part(values: Floats) -> Floats:
        if values.shape[:1] != (length,):
            return values
        return np.concatenate([np.zeros((offset, *values.shape[1:]), np.float32), values[span.start : span.stop]])

    return {name: StoredField(source, part(values)) for name, (source, values) in stored.items()}


def columns_of(
    stored: StoredFields,
    turn_weights: Floats | None,
    has_target: NDArray[np.bool_],
    objective: Objective,
    vocabulary: int,
) -> tuple[dict[str, Floats], NDArray[np.bool_]]:
    """Return a document's fields that differ from their defaults, and the tokens whose target has a weight."""
    fields = objective.fields
    columns = {name: _aligned(field, fields[name], has_target) for name, field in stored.items()}
    if turn_weights is not None:
        if LOSS_WEIGHTS not in fields:
            raise InputError("a response has a weight other than 0 and 1, which this objective cannot use.")
        columns[LOSS_WEIGHTS] = np.roll(turn_weights, -1) * columns.get(LOSS_WEIGHTS, np.float32(1))
    if (weights := columns.get(LOSS_WEIGHTS)) is not None:
        if weights.min() < 0:
            raise InputError(
                f"{stored[LOSS_WEIGHTS].source!r} contains {weights.min():g}, but a weight cannot be negative."
            )
        has_target = has_target & (weights > 0)
        weights[~has_target] = 1
    objective.check({name: rows[has_target] for name, rows in columns.items()}, vocabulary)
    return {
        name: rows
        for name, rows in columns.items()
        if fields[name].default is None or (rows != fields[name].default).any()
    }, has_target


def _aligned(stored: StoredField, field: Field, has_target: NDArray[np.bool_]) -> Floats:
    """Return a row for each token, which is about the target that this token predicts."""
    (source, values), tokens, targets = stored, len(has_target), int(has_target.sum())
    result = np.full((tokens, *values.shape[1:]), (field.default or 0.0) if values.ndim else values, np.float32)
    if values.ndim and len(values) not in (targets, tokens - 1, tokens):
        raise InputError(
            f"{source!r} has {len(values):,} entries, but needs one for each of the document's {tokens:,} tokens or "
            f"for each of its {targets:,} targets."
        )
    if values.ndim:
        result[has_target] = values if len(values) == targets else values[len(values) + 1 - tokens :][has_target[:-1]]
    if not np.isfinite(result).all():
        raise InputError(f"{source!r} is null, NaN or infinite for a token that is trained.")
    return result
