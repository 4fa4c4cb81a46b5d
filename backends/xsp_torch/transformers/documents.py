"""From what transformers' tokenizers and collators give, to documents without padding."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from xsp.errors import InputError
from xsp.layout.pack import per_token

Record = Mapping[str, Any]

_FOR_KERNELS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
"""A flattening collator's other words for what its position_ids say."""


def documents_of(data: Record | Iterable[Record]) -> Iterator[Record]:
    if not isinstance(data, Iterable):
        raise InputError(f"The batch must be a list of records, or a dict of rows, not a {type(data).__name__}.")
    for number, row in enumerate(_rows(data) if isinstance(data, Mapping) else data):
        where = f"Row {number} of the batch"
        yield from _documents(per_token(_fields(row) if isinstance(row, Mapping) else row, where), where)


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


def _documents(row: dict[str, Any], where: str) -> Iterator[Record]:
    """A document starts where the positions do, or where a mask that numbers its documents changes."""
    if "shift_labels" in row:
        raise InputError(f"{where} has 'shift_labels'. Give unshifted 'labels': xsp shifts them.")
    mask, positions = row.pop("attention_mask", np.ones(len(row["input_ids"]))), row.pop("position_ids", None)
    if mask.ndim > 1 or (positions is not None and positions.ndim > 1):
        raise InputError(f"{where} must have one number a token in its mask and its positions.")
    kept = np.flatnonzero(mask)
    starts = mask[kept][1:] != mask[kept][:-1]
    if positions is not None:
        starts |= positions[kept][1:] == 0
    for tokens in np.split(kept, np.flatnonzero(starts) + 1):
        if positions is not None and (positions[tokens] != np.arange(len(tokens))).any():
            raise InputError(f"{where} has 'position_ids' that do not count from 0 in each document.")
        yield {name: values[tokens] for name, values in row.items()}
