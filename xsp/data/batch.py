"""Records that a program passes in memory, as documents and as one step's micro-batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xsp.data.encode import RecordEncoder
from xsp.data.formats.records import RecordLocation
from xsp.data.packing import bins
from xsp.errors import InputError
from xsp.layout.pack import Pack

Records = Iterable[Mapping[str, Any]]
_NAME = "The batch"


def documents_of(records: Records, encoder: RecordEncoder) -> tuple[list[Pack], list[str]]:
    """Return a pack for each document of the records, and the warnings about them."""
    given = records if isinstance(records, Iterable) else ()
    rows = [(RecordLocation(0, number), _plain(record)) for number, record in enumerate(given, 1)]
    if not rows or not all(isinstance(record, dict) for _, record in rows):
        raise InputError("A batch must be a list of one or more records, each of which is a dict.")
    batch, fields = encoder(_NAME, rows), encoder.objective.fields
    if batch.empty_count:
        raise InputError(f"{_NAME} has an empty record.")
    used, documents = {name for columns in batch.columns.values() for name in columns}, []
    for number, pairs in enumerate(batch.pairs):
        ids, targets = np.frombuffer(pairs, np.int32).reshape(-1, 2).T.astype(np.int64)
        extras = {name: fields[name].filled(len(ids)) for name in sorted(used)} | batch.columns.get(number, {})
        documents.append(Pack(ids, targets, np.array([0, len(ids)]), extras))
    return documents, list(batch.warnings.messages([_NAME.lower()]))


def reference_sums(log_probs: object, documents: Sequence[Pack]) -> list[float]:
    """Return each document's log-probability, given as one number or as one for each of its targets."""
    entries = _plain(log_probs)
    if not isinstance(entries, list) or len(entries) != len(documents):
        raise InputError(f"step needs ref_log_probs with an entry for each of {len(documents)} documents.")
    sums = []
    for number, (entry, document) in enumerate(zip(entries, documents, strict=True)):
        values, targets = entry if isinstance(entry, list) else [entry], document.target_count
        if not all(type(x) in (int, float) for x in values) or (values is entry and len(values) != targets):
            raise InputError(f"ref_log_probs[{number}] needs a number for each of the document's {targets:,} targets.")
        sums.append(float(sum(values)))
    return sums


def with_field(documents: Sequence[Pack], name: str, values: Iterable[Any]) -> list[Pack]:
    return [replace(each, extras={**each.extras, name: rows}) for each, rows in zip(documents, values, strict=True)]


def micro_batches_of(documents: Sequence[Pack], group_size: int, capacity: int, dp: int) -> list[list[Pack]]:
    """Pack the documents in order, and return the pack of each dp rank for each micro-batch."""
    lengths = np.array(list(map(len, documents))).reshape(-1, group_size).sum(1).tolist()
    if max(lengths) > capacity:
        raise InputError(
            f"{_NAME} has an example of {max(lengths):,} tokens, but data.seq_len times train.micro_batch is "
            f"{capacity:,}."
        )
    # Smaller packs keep all dp ranks busy on a small batch.
    packs = list(bins.in_order(lengths, min(capacity, sum(lengths) // dp + max(lengths))))
    joined = [
        Pack.join([document for n in members for document in documents[n * group_size : (n + 1) * group_size]])
        for members in [*packs, *[[]] * (-len(packs) % dp)]
    ]
    return [joined[start : start + dp] for start in range(0, len(joined), dp)]


def _plain(value: Any) -> Any:
    """Convert the arrays and tensors in a record to lists, as a file would have them."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float) else _plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
