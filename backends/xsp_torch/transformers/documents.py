"""Conversion of the output of transformers' tokenizers and collators to documents without padding."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.layout.pack import per_token

Record = Mapping[str, Any]

_BOUNDS = "cu_seq_lens_q"
_FOR_KERNELS = (_BOUNDS, "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The fields of DataCollatorWithFlattening that describe a complete row and not single tokens."""


def documents_of(data: Record | Iterable[Record]) -> Iterator[Record]:
    """Yield the unpadded documents in a list of records, or in a dict of rows."""
    if not isinstance(data, Iterable):
        raise InputError(f"The batch must be a list of records, or a dict of rows, not a {type(data).__name__}.")
    rows = _rows(data) if isinstance(data, Mapping) else list(data)
    if isinstance(data, Mapping) and len(rows) > 1 and data.get("position_ids") is not None:
        data = {**data, _BOUNDS: None}  # TRL counts these over all rows. The positions give the same documents.
    for number, row in enumerate(rows):
        where = f"Row {number} of the batch"
        fields = per_token(_fields(row) if isinstance(row, Mapping) else row, where)
        yield from _documents(fields, (data if isinstance(data, Mapping) else row).get(_BOUNDS), where)


def _fields(record: Record) -> dict[str, Any]:
    return {
        name: values.detach().cpu() if torch.is_tensor(values) else values
        for name, values in record.items()
        if values is not None and name not in _FOR_KERNELS
    }


def _rows(batch: Record) -> list[Record]:
    fields = _fields(batch)
    ids = fields.get("input_ids", ())
    if not (_length(ids) and _length(ids[0]) is not None):
        return [fields]
    for name, values in fields.items():
        if _length(values) != len(ids):
            raise InputError(f"The batch's {name!r} needs an entry for each of the {len(ids)} rows of 'input_ids'.")
    return [{name: values[row] for name, values in fields.items()} for row in range(len(ids))]


def _length(values: Any) -> int | None:
    try:
        return len(values)
    except TypeError:
        return None


def _documents(row: dict[str, Any], bounds: Any, where: str) -> Iterator[Record]:
    """Split a row where `position_ids` is 0, at each cu_seqlens boundary, and where the mask or `seq_idx` changes."""
    if "shift_labels" in row:
        raise InputError(f"{where} has 'shift_labels'. Pass unshifted 'labels': xsp shifts them.")
    ones, positions = np.ones(len(row["input_ids"])), row.pop("position_ids", None)
    mask, numbers = row.pop("attention_mask", ones), row.pop("seq_idx", ones)
    if any(np.ndim(values) > 1 for values in (mask, positions, numbers)):
        raise InputError(f"{where} must have one number per token in its mask, its positions and its seq_idx.")
    kept = np.flatnonzero(mask)
    marks = np.stack([mask, numbers, ones if bounds is None else _numbered(bounds, len(ones), where)])[:, kept]
    starts = (marks[:, 1:] != marks[:, :-1]).any(0)
    if positions is not None:
        starts |= positions[kept][1:] == 0
    for tokens in np.split(kept, np.flatnonzero(starts) + 1):
        if positions is not None and (positions[tokens] != np.arange(len(tokens))).any():
            raise InputError(
                f"{where} has 'position_ids' that do not count from 0 in each document. If the row is one "
                "document, leave them out."
            )
        yield {name: values[tokens] for name, values in row.items()}


def _numbered(bounds: Any, tokens: int, where: str) -> NDArray[np.intp]:
    """Return each token's document number."""
    ends = np.ravel(bounds.cpu() if torch.is_tensor(bounds) else bounds)
    if ends[:1].tolist() != [0] or ends[-1] != tokens or (np.diff(ends) < 0).any():
        raise InputError(
            f"{where} has {tokens} tokens, so {_BOUNDS!r} must rise from 0 to {tokens}. "
            "For several rows, pass 'position_ids' instead."
        )
    return np.searchsorted(ends, np.arange(tokens), side="right")
