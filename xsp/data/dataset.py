"""The packed dataset: packed sequences in flat, memory-mapped arrays that ranks share through the page cache."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.config.schema import DataConfig
from xsp.data.cache.store import save_array
from xsp.data.formats.objective_fields import Floats
from xsp.data.megatron.token_file import TokenColumn, TokenFile
from xsp.data.origins import Origin, RecordOrigins, indexed_origins
from xsp.data.packing.index import PackIndex, Tokens, concat_ranges, cumulative
from xsp.errors import XspError
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints

_TOKENS = ("input_ids", "targets")
_ARRAYS = ("bounds", "first_bounds", "target_counts")
_INDEX_FIELDS = tuple(each.name for each in fields(PackIndex))
_METADATA = "dataset.json"


@dataclass(frozen=True, eq=False)
class BlendedPacks:
    """The packs of a blend, which stay in the datasets that they come from."""

    parts: Sequence["PackedDataset"]
    drawn: Ints
    """For each pack of the blend, its number among the concatenated packs of `parts`."""

    def documents(self, index: int, own: range) -> Pack:
        """Return some consecutive documents of a pack."""
        firsts = cumulative(np.array([len(part) for part in self.parts]))
        part = int(np.searchsorted(firsts, self.drawn[index], side="right")) - 1
        pack = self.parts[part].documents(int(self.drawn[index] - firsts[part]), own)
        # Packs can be joined only if they have the same fields, and an optional one may be in only some datasets.
        defaults = {
            name: np.full((len(pack), *rows.shape[1:]), other.defaults[name], np.float32)
            for other in self.parts
            for name, rows in other.extras.items()
            if name not in pack.extras
        }
        return replace(pack, extras={**pack.extras, **defaults})

    def origins(self, packs: Ints) -> list[Origin]:
        found, drawn = [], self.drawn[packs]
        for part in self.parts:
            found += part.origins(drawn[(drawn >= 0) & (drawn < len(part))].tolist())
            drawn = drawn - len(part)
        return found


@dataclass(frozen=True, eq=False)
class PackedDataset:
    """All packs of one epoch, concatenated. A pack is a sequence of documents with at most `data.seq_len` tokens."""

    tokens: tuple[Tokens, Tokens] | tuple[TokenColumn, TokenColumn] | BlendedPacks
    """The ids and the targets of all packs."""
    bounds: Ints
    """The cu_seqlens of the entire dataset: 0, and then each boundary that attention does not cross."""
    first_bounds: Ints
    """The index in `bounds` of each pack's start, followed by the index of the last pack's end."""
    target_counts: Ints
    """The number of tokens in each pack that have a target (a label)."""
    digest: str
    """The SHA-256 of the packs. It does not depend on the data file's name, encoding or formatting."""
    summary: str
    """A description of the documents, tokens and packs, for the user."""
    records: RecordOrigins | None = None
    """The records that the packs were made from. Blends and Megatron data find their origins through `tokens`."""
    extras: Mapping[str, Floats] = field(default_factory=dict)
    """The objective's fields, with a row for each token. A blend leaves them in its parts."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The value of each of the `extras` for a record that lacks it."""
    document_extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Fields that a run computes, with a value for each document of `bounds`. They are not saved."""

    @classmethod
    def of_indexed(
        cls, files: list[TokenFile], contents: bytes, pieces: PackIndex, data: DataConfig, summary: str
    ) -> "PackedDataset":
        """Return packs whose tokens stay in Megatron's `.bin` files. `contents` has the checksums of those files."""
        bounds, first_bounds = pieces.bounds(data.isolate_documents)
        # The file's ids and the ranges taken from them determine the packs, and are much faster to hash than the packs.
        digest = _digest(
            np.frombuffer(contents, np.uint8), pieces.starts, pieces.edges, pieces.continues, bounds, first_bounds
        )
        across = data.predict_next_document
        return cls(_columns(files, pieces, across), bounds, first_bounds, pieces.target_counts(across), digest, summary)

    @classmethod
    def of_blend(cls, parts: Sequence["PackedDataset"], drawn: Ints, summary: str) -> "PackedDataset":
        """Return the packs `drawn` from the concatenated packs of `parts`, without copying their tokens."""
        lengths = np.concatenate([np.diff(part.bounds) for part in parts])
        sizes = np.concatenate([np.diff(part.first_bounds) for part in parts])
        bounds = cumulative(lengths[concat_ranges(cumulative(sizes)[drawn], sizes[drawn])])
        targets = np.concatenate([part.target_counts for part in parts])[drawn]
        digest = _digest(np.frombuffer("".join(part.digest for part in parts).encode(), np.uint8), drawn)
        return cls(BlendedPacks(parts, drawn), bounds, cumulative(sizes[drawn]), targets, digest, summary)

    def __len__(self) -> int:
        return len(self.target_counts)

    def __getitem__(self, index: int) -> Pack:
        index = range(len(self))[index]
        return self.documents(index, range(self.first_bounds[index + 1] - self.first_bounds[index]))

    def select(self, numbers: Ints) -> Pack:
        """Return the documents with these numbers in the whole dataset. Neighbours in a pack are read together."""
        packs = np.searchsorted(self.first_bounds, numbers, "right") - 1
        own = numbers - self.first_bounds[packs]
        edges = np.flatnonzero((np.diff(packs, prepend=-1) != 0) | (np.diff(own, prepend=-1) != 1)).tolist()
        runs = pairwise([*edges, len(numbers)])
        return Pack.join([self.documents(packs[start], range(own[start], own[stop - 1] + 1)) for start, stop in runs])

    def documents(self, index: int, own: range) -> Pack:
        """Return some consecutive documents of the pack `index`."""
        first, last = self.first_bounds[index] + own.start, self.first_bounds[index] + own.stop
        bounds = np.array(self.bounds[first : last + 1])
        extras = {name: np.repeat(values[first:last], np.diff(bounds)) for name, values in self.document_extras.items()}
        if isinstance(self.tokens, BlendedPacks):
            pack = self.tokens.documents(index, own)
            return replace(pack, extras={**pack.extras, **extras})
        input_ids, targets = (np.array(column[bounds[0] : bounds[-1]], np.int64) for column in self.tokens)
        extras |= {name: np.array(rows[bounds[0] : bounds[-1]]) for name, rows in self.extras.items()}
        return Pack(input_ids, targets, bounds - bounds[0], extras)

    @property
    def token_counts(self) -> Ints:
        return np.diff(self.bounds[self.first_bounds])

    def origins(self, packs: Sequence[int]) -> list[Origin]:
        """Return the place in the user's files of each document in these packs."""
        numbers = np.array(packs, np.int64)
        if isinstance(self.tokens, BlendedPacks):
            return self.tokens.origins(numbers)
        if isinstance(column := self.tokens[0], TokenColumn):
            return list(indexed_origins(column, numbers))
        return list(self.records.of_packs(numbers)) if self.records else []

    def save(self, folder: Path) -> None:
        """Save the dataset for the ranks to open. The tokens of a Megatron dataset stay in their .bin files."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        metadata: dict[str, Any] = {"digest": self.digest, "summary": self.summary, "defaults": self.defaults}
        arrays |= {f"extra-{number}": self.extras[name] for number, name in enumerate(self.defaults)}
        if isinstance(self.tokens, BlendedPacks):
            arrays["drawn"], metadata["parts"] = self.tokens.drawn, len(self.tokens.parts)
            for number, part in enumerate(self.tokens.parts):
                part.save(folder / str(number))
        elif isinstance(targets := self.tokens[1], TokenColumn):
            arrays |= vars(targets.pieces)
            metadata |= {"across_documents": targets.across_documents, "files": list(map(asdict, targets.files))}
        else:
            arrays |= zip(_TOKENS, self.tokens, strict=True)
        if self.records:
            arrays |= {"record_rows": self.records.rows, "record_firsts": self.records.firsts}
            metadata["record_files"] = self.records.files
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, array in arrays.items():
                save_array(folder / f"{name}.npy", array)
            (folder / _METADATA).write_text(json.dumps(metadata), "utf-8")
        except OSError as error:
            raise XspError(f"The packed data cannot be written to {folder}: {error}.") from None

    @classmethod
    def open(cls, folder: Path) -> "PackedDataset":
        """Memory-map a dataset that `save` wrote."""

        def load(*names: str) -> list[Any]:
            return [np.load(folder / f"{name}.npy", mmap_mode="r", allow_pickle=False) for name in names]

        try:
            metadata = json.loads((folder / _METADATA).read_text("utf-8"))
            tokens: Any
            if "parts" in metadata:
                tokens = BlendedPacks([cls.open(folder / str(n)) for n in range(metadata["parts"])], *load("drawn"))
            elif "files" in metadata:
                files = [TokenFile(**file) for file in metadata["files"]]
                tokens = _columns(files, PackIndex(*load(*_INDEX_FIELDS)), metadata["across_documents"])
            else:
                tokens = tuple(load(*_TOKENS))
            bounds, first_bounds, target_counts = load(*_ARRAYS)
            names = metadata.get("record_files")
            records = RecordOrigins(names, *load("record_rows", "record_firsts")) if names else None
            digest, summary, defaults = (metadata[key] for key in ("digest", "summary", "defaults"))
            extras = {name: load(f"extra-{number}")[0] for number, name in enumerate(defaults)}
            return cls(tokens, bounds, first_bounds, target_counts, digest, summary, records, extras, defaults)
        except (OSError, ValueError, EOFError) as error:
            raise XspError(f"The packed data in {folder} cannot be read: {error}.") from None


def _columns(files: list[TokenFile], pieces: PackIndex, across_documents: bool) -> tuple[TokenColumn, TokenColumn]:
    return TokenColumn(files, pieces, shifted=False), TokenColumn(
        files, pieces, shifted=True, across_documents=across_documents
    )


def _digest(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256(repr([len(array) for array in arrays]).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
