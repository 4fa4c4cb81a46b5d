"""Sequence packing: documents concatenated without padding, with `cu_seqlens`, shifted labels and positions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.layout.shard import IGNORE, Ints, MeshT, Shard, even_split, rows_of, targets_by_document, zigzag_split

_COMPUTED_FIELDS = ("input_ids", "targets", "positions")


@dataclass(frozen=True, eq=False)
class Pack:
    """The packed sequence of one micro-batch. Labels are shifted before sharding, so none is lost at a shard's edge."""

    input_ids: Ints
    targets: Ints
    """The shifted labels: the token that each position must predict, or IGNORE."""
    cu_seqlens: Ints
    """The document boundaries, starting with 0. Attention and positions never cross them. No document is empty."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The user's additional arrays, with one row per token."""
    empty: tuple[int, ...] = ()
    """The indices of the user's documents that have no tokens. Per-document results still have entries for them."""
    sp: int | None = None
    """The size of the sp group that runs this pack, if it is not the mesh's."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def target_count(self) -> int:
        """The number of tokens that count towards the loss."""
        return int(np.count_nonzero(self.targets != IGNORE))

    @property
    def document_targets(self) -> Ints:
        """The number of such tokens in each document."""
        return targets_by_document(self.targets, self.cu_seqlens)

    @property
    def positions(self) -> Ints:
        """The position ids, which restart from 0 in each document."""
        return np.arange(len(self), dtype=np.int64) - np.repeat(self.cu_seqlens[:-1], np.diff(self.cu_seqlens))

    @classmethod
    def join(cls, packs: Sequence["Pack"]) -> "Pack":
        """Concatenate the documents of `packs` into one pack. An empty list results in an empty pack."""
        nothing = np.zeros(0, np.int64)
        return cls(
            np.concatenate([nothing, *(part.input_ids for part in packs)]),
            np.concatenate([nothing, *(part.targets for part in packs)]),
            np.concatenate([np.zeros(1, np.int64), *(np.diff(part.cu_seqlens) for part in packs)]).cumsum(),
            {
                name: np.concatenate([part.extras[name] for part in packs])
                for name in (packs[0].extras if packs else ())
            },
        )

    def select(self, documents: Ints) -> "Pack":
        """Return a pack of the documents with these indices."""
        starts, lengths = self.cu_seqlens[documents], np.diff(self.cu_seqlens)[documents]
        edges = np.append(0, np.cumsum(lengths))
        rows = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], lengths)
        return Pack(self.input_ids[rows], self.targets[rows], edges, {name: x[rows] for name, x in self.extras.items()})

    def shard(self, mesh: MeshT) -> Shard[MeshT]:
        """Return this rank's shard. Every rank of a sequence-parallel group must shard the same pack."""
        fields = {"input_ids": self.input_ids, "targets": self.targets, "positions": self.positions, **self.extras}
        mesh = mesh.with_sp(self.sp) if self.sp and self.sp != mesh.dims.sp else mesh
        dims = mesh.dims
        sp_ranges = (even_split if dims.only_ulysses else zigzag_split)(len(self), dims.sp)
        local = sp_ranges[dims.index("sp", mesh.rank)]
        rows = even_split(sum(map(len, local)), dims.tp) if dims.tp > 1 and dims.tp_sequence_parallel else ()
        return Shard(
            mesh, self.cu_seqlens, sp_ranges, fields, tuple(rows_of(local, part) for (part,) in rows), self.empty
        )


def pack(documents: Iterable[Mapping[str, Any]]) -> Pack:
    """Concatenate documents into a packed sequence.

    Each document is a mapping with `input_ids`, optional unshifted `labels`, and any other fields that have one value
    per token.
    """
    parts: list[Pack] = []
    for number, record in enumerate(documents):
        part = _document(record, f"Document {number}")
        if parts and part.extras.keys() != parts[0].extras.keys():
            raise InputError(
                f"Document {number} has the extra fields {sorted(part.extras)}, "
                f"but document 0 has {sorted(parts[0].extras)}."
            )
        parts.append(part)
    empty = tuple(number for number, part in enumerate(parts) if not len(part))
    return replace(Pack.join([part for part in parts if len(part)] or parts), empty=empty)


def per_token(record: Mapping[str, Any], where: str) -> dict[str, NDArray[Any]]:
    """Convert a record's fields to arrays, and check that each has one entry per token. `where` starts each error."""
    if not isinstance(record, Mapping) or record.get("input_ids") is None:
        raise InputError(f"{where} is not a record with 'input_ids', such as {{'input_ids': [5, 6, 7]}}.")
    arrays = {name: _array(values, f"{where}: {name!r}") for name, values in record.items() if values is not None}
    if arrays["input_ids"].ndim != 1:
        raise InputError(f"{where}: 'input_ids' must be a flat list of integers.")
    tokens = len(arrays["input_ids"])
    for name, values in arrays.items():
        if values.shape[:1] != (tokens,):
            raise InputError(
                f"{where}: {name!r} has shape {values.shape}, but needs one entry for each of {tokens} tokens."
            )
    return arrays


def _document(record: Mapping[str, Any], where: str) -> Pack:
    arrays = per_token(record, where)
    if not arrays.pop("attention_mask", np.ones(0)).all():
        raise InputError(
            f"{where} has padding: its 'attention_mask' contains zeros. Pass each document without padding."
        )
    ids = _token_ids(arrays.pop("input_ids"), f"{where}: 'input_ids'")
    if name := next((name for name in _COMPUTED_FIELDS if name in arrays), None):
        raise InputError(f"{where} has a field {name!r}, which xsp computes itself. Rename the field.")
    labels = _token_ids(arrays.pop("labels", ids), f"{where}: 'labels'", IGNORE)
    targets = np.append(labels, IGNORE)[1:]
    return Pack(ids, targets, np.unique([0, len(ids)]), arrays)


def _array(values: object, what: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error


def _token_ids(values: NDArray[Any], what: str, allowed: int = 0) -> Ints:
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise InputError(f"{what} must be a flat list of integers.")
    negative = values[(values < 0) & (values != allowed)]
    if negative.size:
        raise InputError(f"{what} contains {negative[0]}, which is not a valid token id.")
    return values.astype(np.int64)
