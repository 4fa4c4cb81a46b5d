"""Tokenize a dataset into the cache. The cache key consists of the files' contents and the tokenizer's fingerprint.

The body of a cache entry has the id and the target of each token, in file order, followed by a table with one row per
document, and by the columns of the objective's fields.
"""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.data.cache.columns import Column, ColumnWriter
from xsp.data.cache.store import CacheEntry, Write, entry_name, open_or_create
from xsp.data.encode import TABLE, Encoder, RecordEncoder
from xsp.data.formats.records import RecordLocation, Row, fields_read
from xsp.data.packing.index import Tokens
from xsp.data.sources import FileState, RecordFile
from xsp.data.warnings import RecordWarnings
from xsp.data.workers import Batch, encode_batches
from xsp.errors import InputError
from xsp.layout.shard import Ints

_BATCH_SIZE = 500_000
"""The number of characters or ids per batch: enough to keep the tokenizer's threads busy, with little memory."""
_VALUE_SIZE = 20
"""The size that each value adds to a batch besides its content. It limits batches of very short records."""
_PAIR_BYTES = 8  # An id and a target, both int32.


@dataclass(frozen=True, eq=False)
class TokenizedDocuments:
    """All non-empty documents of a dataset, concatenated in file order. It implements `DocumentLengths`."""

    entry: CacheEntry
    files: list[str]
    lengths: Ints
    has_labels: NDArray[np.bool_]

    @property
    def empty_count(self) -> int:
        return int(self.entry.metadata["empty_count"])

    @property
    def warnings(self) -> list[str]:
        return list(RecordWarnings.from_json(self.entry.metadata["warnings"]).messages(self.files))

    @property
    def table(self) -> NDArray[Any]:
        """The memory-mapped table that has a row of `TABLE` for each document."""
        return _table(self.entry)

    @property
    def file_ends(self) -> list[int]:
        """The number of documents up to the end of each file."""
        return list(self.entry.metadata["file_ends"])

    def hashes(self) -> Ints:
        return np.array(self.table["hash"])

    def location(self, document: int) -> str:
        row, file = self.table[document], self.files[bisect_right(self.file_ends, document)]
        return f"{file}, {RecordLocation(int(row['line']), int(row['record']))}"

    def pairs(self, starts: Ints, lengths: Ints) -> Tokens:
        """Return the (id, target) pair of each token in these ranges."""
        return np.frombuffer(self.rows(starts, lengths, 0, _PAIR_BYTES), np.int32).reshape(int(lengths.sum()), 2)

    @property
    def columns(self) -> dict[str, Column]:
        return {name: Column(*column) for name, column in self.entry.metadata["columns"].items()}

    def rows(self, starts: Ints, lengths: Ints, offset: int, size: int) -> bytearray:
        """Read ranges of an array that starts at the byte `offset` and has `size` bytes per token."""
        return bytearray().join(map(self.entry.read, (offset + starts * size).tolist(), (lengths * size).tolist()))


class _NeedsTokenizer(Exception):
    """Stops an attempt to read the data without loading the tokenizer."""


@contextmanager
def tokenized_documents(
    files: Sequence[RecordFile], encoder: RecordEncoder, limit: int | None = None
) -> Iterator[TokenizedDocuments]:
    """Open the documents of the files, and tokenize them first if they are not cached.

    With a `limit`, only that many records are read, and the cache is not used.
    """
    entry = _entry(files, encoder, limit)
    with entry.file:
        table = _table(entry)
        names = [file.path for file in files]
        yield TokenizedDocuments(entry, names, np.array(table["length"]), np.array(table["has_labels"], np.bool_))


def _table(entry: CacheEntry) -> NDArray[Any]:
    return entry.map(TABLE, entry.metadata["tokens"] * _PAIR_BYTES, entry.metadata["file_ends"][-1])


def _entry(files: Sequence[RecordFile], encoder: RecordEncoder, limit: int | None) -> CacheEntry:
    states = [file.state() for file in files]
    make = partial(_write, files, states, limit)
    if None in states or limit is not None:
        return open_or_create(None, partial(make, encoder))
    key = [file.cache_key() for file in files], encoder.cache_key
    # Only reading the data shows whether it needs a tokenizer. For text, this attempt stops at the first batch.
    try:
        return open_or_create(entry_name("tokens", key), partial(make, replace(encoder, tokenizer=_no_tokenizer)))
    except _NeedsTokenizer:
        pass
    return open_or_create(entry_name("tokens", key, encoder.tokenizer().fingerprint), partial(make, encoder))


def _no_tokenizer() -> Encoder:
    raise _NeedsTokenizer


def _write(
    files: Sequence[RecordFile],
    states: list[list[FileState] | None],
    limit: int | None,
    encoder: RecordEncoder,
    write: Write,
) -> dict[str, Any]:
    table, counts, warnings, tokens, empty_count = array("q"), [0] * len(files), RecordWarnings(), 0, 0
    offsets = [0, *accumulate(sum(size for size, _, _ in state or ()) for state in states)]
    wanted = fields_read(encoder.data.columns, encoder.objective)

    def rows(progress: Callable[[int], None]) -> Iterator[tuple[int, Row]]:
        for index, (file, state, offset) in enumerate(zip(files, states, offsets, strict=False)):
            for row in file.rows(lambda done, offset=offset: progress(offset + done), wanted):  # type: ignore[misc]
                yield index, row
            # Otherwise these tokens would be cached under the checksum of different contents.
            if file.state() != state:
                raise InputError(f"{file.path} changed while it was being read. Start again once it is complete.")

    with (
        _progress_bar(offsets[-1]) as progress,
        closing(encode_batches(_batches(islice(rows(progress), limit), files), encoder)) as batches,
        ColumnWriter(encoder.objective.fields) as writer,
    ):
        for index, batch in batches:
            for number, pairs in enumerate(batch.pairs):
                write(pairs)
                if number in batch.columns:
                    writer.add(tokens, batch.columns[number])
                tokens += len(pairs) // _PAIR_BYTES
            table.extend(batch.table)
            counts[index] += len(batch.pairs)
            empty_count += batch.empty_count
            warnings.merge(batch.warnings, index)
        write(memoryview(table))
        columns = writer.finish(tokens, tokens * _PAIR_BYTES + len(table) * table.itemsize, write)
    file_ends = list(accumulate(counts))
    return {
        "tokens": tokens,
        "empty_count": empty_count,
        "file_ends": file_ends,
        "warnings": warnings.to_json(),
        "columns": columns,
    }


def _batches(rows: Iterator[tuple[int, Row]], files: Sequence[RecordFile]) -> Iterator[Batch]:
    """Group consecutive records of one file."""
    batch: list[Row] = []
    file = size = 0
    try:
        for index, row in rows:
            if batch and (index != file or size >= _BATCH_SIZE):
                yield file, files[file].path, batch
                batch, size = [], 0
            batch.append(row)
            file, size = index, size + _size(row[1])
    except InputError:
        yield file, files[file].path, batch  # An error in an earlier record is reported first.
        raise
    yield file, files[file].path, batch


def _size(value: Any) -> int:
    """Estimate the number of characters or ids in a value."""
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return sum(map(_size, value))
    return _VALUE_SIZE + (len(value) if isinstance(value, str | list) else 0)


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports the bytes done. Only a terminal shows the bar, because it would flood a log."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Tokenizing", total=total or None)
        yield lambda done: bar.update(task, completed=done)
