"""The objective's fields in a cache entry. Each is a float32 column with a row for every token of the dataset."""

import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from xsp.data.cache.store import CHUNK, Write
from xsp.data.formats.objective_fields import Floats
from xsp.objectives.base import Field


class Column(NamedTuple):
    """The byte offset of a column in its entry, the shape of a row, and the value for documents that lack the field."""

    offset: int
    shape: tuple[int, ...]
    default: float

    @property
    def row_bytes(self) -> int:
        return 4 * math.prod(self.shape)


class ColumnWriter(ExitStack):
    """Collects the columns in temporary files while the tokens are written. A field that no record has is omitted."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        super().__init__()
        self._columns = {name: Column(0, (f.width,) if f.width else (), f.default or 0.0) for name, f in fields.items()}
        self._files: dict[str, IO[bytes]] = {}

    def add(self, start: int, values: Mapping[str, Floats]) -> None:
        """Add the fields of the document whose first token has the index `start`."""
        for name, rows in values.items():
            if name not in self._files:
                self._files[name] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._fill(name, start)
            self._files[name].write(rows.tobytes())

    def finish(self, tokens: int, offset: int, write: Write) -> dict[str, Column]:
        """Append the columns to an entry that has `offset` bytes so far."""
        written = {}
        for name, file in sorted(self._files.items()):
            self._fill(name, tokens)
            written[name], offset = self._columns[name]._replace(offset=offset), offset + file.tell()
            file.seek(0)
            for chunk in iter(partial(file.read, CHUNK), b""):
                write(chunk)
        return written

    def _fill(self, name: str, tokens: int) -> None:
        column, file = self._columns[name], self._files[name]
        while missing := tokens * column.row_bytes - file.tell():
            file.write(np.full(min(missing, CHUNK) // 4, column.default, np.float32).tobytes())
