"""Prepare `data.path` for training: read and tokenize each dataset, hold out validation data, pack, and blend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from xsp.config.schema import DataConfig
from xsp.data.cache.packs import cache_packs
from xsp.data.cache.tokenize import TokenizedDocuments, tokenized_documents
from xsp.data.dataset import PackedDataset
from xsp.data.encode import Encoder, LazyTokenizer, RecordEncoder
from xsp.data.megatron.index import IndexedDataset, read_indexed
from xsp.data.origins import RecordOrigins
from xsp.data.packing.blend import blend, interleaved, packs_per_epoch
from xsp.data.packing.examples import check_settings, check_truncation, pack_examples
from xsp.data.packing.packing import (
    DocumentLengths,
    Packing,
    Selection,
    held_out,
    kept_lengths,
    no_target_error,
    pack_documents,
)
from xsp.data.sources import absent, file_warnings, indexed_prefix, record_files
from xsp.data.warnings import located
from xsp.errors import InputError
from xsp.formatting import counted
from xsp.layout.shard import Ints
from xsp.objectives.base import Objective
from xsp.objectives.sft import DEFAULT

READING = 1
"""Increase this when a correction changes the packs of some data. A run stores it, to explain a failed resume."""


@dataclass(frozen=True, eq=False)
class PreparedData:
    """The packs of `data.path`, and what the user should know about them."""

    dataset: PackedDataset
    eval_data: PackedDataset | None
    """The packs of the documents that `data.eval_fraction` holds out."""
    lengths: Ints
    """The number of tokens in each training document, after truncation. A document counts once, even in a blend."""
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class _PackedPart:
    """The packs of one dataset of a blend. A single dataset is a blend with one part."""

    data: DataConfig
    dataset: PackedDataset
    packing: Packing
    checksum: bytes = b""
    """For a Megatron indexed dataset, the SHA-256 of its token ids."""
    indexed: IndexedDataset | None = None


def prepare(
    data: DataConfig,
    *,
    vocabulary: int,
    tokenizer: Callable[[], Encoder],
    seed: int,
    positions: int | None = None,
    objective: Objective = DEFAULT,
) -> PreparedData:
    """Read, tokenize and pack `data.path`.

    `tokenizer` is called only if there are texts or chats, once per process. `positions` is the model's context length.
    """
    encoder = RecordEncoder(data, vocabulary, LazyTokenizer(tokenizer), objective)
    training: list[_PackedPart] = []
    validation: list[_PackedPart] = []
    warnings: list[str] = []
    for part in datasets_of(data):
        with open_documents(part, encoder) as documents:
            warnings += file_warnings(part.paths)
            if isinstance(documents, IndexedDataset):
                pack = partial(_pack_indexed, documents, documents.tokens.scan(documents, vocabulary))
            else:
                pack = partial(_pack_records, documents, objective)
                warnings += documents.warnings
            held = held_out(documents, part)
            training.append(pack(part, seed, None if held is None else ~held))
            if held is not None and held.any():
                validation.append(pack(part.model_copy(update={"shuffle": False}), 0, held))
            warnings += _beyond_positions(documents, part, positions)
    if data.eval_fraction and not validation:
        raise InputError(
            f"{data.name}: data.eval_fraction={data.eval_fraction:g} holds out no document, because there are too few. "
            "Raise it, or set data.eval_path instead."
        )
    kept = np.concatenate([part.packing.kept for part in training])
    eval_data = _blended(validation, None) if validation else None
    return PreparedData(_blended(training, data.weights), eval_data, kept[kept > 0], warnings)


def datasets_of(data: DataConfig) -> list[DataConfig]:
    """Return a config for each dataset that is packed separately.

    These are the parts of a blend. In a list without weights, neighbouring files of records form one dataset.
    """
    groups: list[Sequence[str]] = []
    for together, group in groupby(data.paths, lambda path: not (data.weights or indexed_prefix(path))):
        paths = tuple(group)
        groups += [paths] if together else [(path,) for path in paths]
    return [data.model_copy(update={"path": paths[0] if len(paths) == 1 else paths}) for paths in groups]


@contextmanager
def open_documents(
    data: DataConfig, encoder: RecordEncoder, limit: int | None = None
) -> Iterator[TokenizedDocuments | IndexedDataset]:
    """Open the documents of one dataset. With a `limit`, they may end after that many records."""
    objective = encoder.objective
    if not objective.splits_documents:
        check_settings(data, pairs=objective.pairs)
    if prefix := indexed_prefix(data.paths[0]):
        if not objective.splits_documents or any(field.default is None for field in objective.fields.values()):
            raise InputError(f"{data.name} is a Megatron indexed dataset, which lacks the fields of this objective.")
        yield read_indexed(prefix)
        return
    if data.predict_next_document and not absent(data):
        raise InputError(f"data.predict_next_document needs a Megatron indexed dataset, but {data.name} is not one.")
    with tokenized_documents(record_files(data.paths), encoder, limit) as documents:
        yield documents


def _pack_records(
    documents: TokenizedDocuments, objective: Objective, data: DataConfig, seed: int, selected: Selection
) -> _PackedPart:
    pack = pack_documents if objective.splits_documents else partial(pack_examples, objective.group_size)
    packing = pack(documents, data, seed, selected)
    bounds, first_bounds = packing.pieces.bounds(data.isolate_documents)
    input_ids, targets, counts, digest, extras = cache_packs(documents, packing.pieces, bounds, first_bounds)
    if not objective.splits_documents:
        check_truncation(documents, packing, targets)
    if not counts.any():
        raise InputError("\n".join([str(no_target_error(data, labels=True)), *documents.warnings]))
    files = f"{counted(len(documents.files), 'file')}, " * (len(documents.files) > 1)
    summary, records = files + packing.summary, RecordOrigins.of(documents, packing.pieces)
    defaults = {name: column.default for name, column in documents.columns.items()}
    dataset = PackedDataset(
        (input_ids, targets), bounds, first_bounds, counts, digest, summary, records, extras, defaults
    )
    return _PackedPart(data, dataset, packing)


def _pack_indexed(
    documents: IndexedDataset, checksum: bytes, data: DataConfig, seed: int, selected: Selection
) -> _PackedPart:
    packing = pack_documents(documents, data, seed, selected)
    dataset = PackedDataset.of_indexed([documents.tokens], checksum, packing.pieces, data, packing.summary)
    if not dataset.target_counts.any():
        raise no_target_error(data, labels=False)
    return _PackedPart(data, dataset, packing, checksum, documents)


def _blended(parts: list[_PackedPart], weights: Sequence[float] | None) -> PackedDataset:
    """Interleave the packs of the parts. Without weights, each pack occurs once."""
    if len(parts) == 1:
        return parts[0].dataset
    sizes, names = [len(part.dataset) for part in parts], [part.data.name for part in parts]
    counts = packs_per_epoch(list(zip(weights, names, strict=True)), sizes) if weights else sizes
    lines = [f"a blend of {len(parts)} datasets, {counted(sum(counts), 'pack')} per epoch"]
    for part, size, count in zip(parts, sizes, counts, strict=True):
        name = ", ".join(Path(path).name for path in part.data.paths)
        lines.append(f"  {count / sum(counts):.1%} from {name}, seen {count / size:,.2f} times: {part.dataset.summary}")
    summary, files = "\n".join(lines), [part.indexed.tokens for part in parts if part.indexed]
    if len(files) < len(parts):
        return PackedDataset.of_blend([part.dataset for part in parts], interleaved(sizes, counts), summary)
    # One index over all .bin files lets a blend of thousands of datasets share a few open files.
    pieces = blend([part.packing.pieces for part in parts], [file.count for file in files], counts)
    return PackedDataset.of_indexed(files, b"".join(part.checksum for part in parts), pieces, parts[0].data, summary)


def _beyond_positions(documents: DocumentLengths, data: DataConfig, positions: int | None) -> list[str]:
    """Return a warning if the model would see position ids beyond its context length."""
    if not positions or data.seq_len <= positions:
        return []
    kept = kept_lengths(documents.lengths, data)
    limit = f"the model's context length of {positions:,} positions"
    advice = "To extend the context, raise max_position_embeddings and scale RoPE in model.overrides."
    if not data.isolate_documents and data.packing != "none" and kept.sum() > positions:
        return [f"With data.isolate_documents=false, packs of up to {data.seq_len:,} tokens exceed {limit}. {advice}"]
    beyond = np.flatnonzero(kept > positions)
    if not len(beyond):
        return []
    warning = f"The document has {kept[beyond[0]]:,} tokens, more than {limit}. {advice}"
    return [located(warning, len(beyond), "document", documents.location(beyond[0]))]
