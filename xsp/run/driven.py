"""`xsp.Trainer`: a trainer that another program, such as an RL system, drives batch by batch."""

import logging
import math
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xsp.checkpoint.directory import CheckpointDir
from xsp.comm.control import run_and_sync_errors
from xsp.comm.startup import join
from xsp.config.load import ConfigLike, as_arguments, load_leniently
from xsp.data.batch import Records, documents_of, micro_batches_of, reference_sums, with_field
from xsp.data.encode import LazyTokenizer, RecordEncoder
from xsp.data.packing.index import cumulative
from xsp.errors import InputError, raise_problems
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.io.atomic import require_vacant
from xsp.layout.pack import Pack
from xsp.layout.shard import IGNORE
from xsp.objectives.base import LOSS_WEIGHTS, REFERENCE, WEIGHTS, Field
from xsp.objectives.preference import DPO
from xsp.objectives.sft import SFT
from xsp.run.checkpointing import CheckpointManager
from xsp.run.export import BaseModel, model_tensors, write_result
from xsp.run.final import export_together
from xsp.run.job import dims_of, resolve
from xsp.run.merge import merged_tensors
from xsp.run.metadata import RunMetadata, dotted
from xsp.run.trainable import TrainableModel
from xsp.train import trainer as engine
from xsp.train.balance.balancer import StepDocuments
from xsp.train.optim.lr_scheduler import LRScheduler


class _Scoring(SFT):
    """Reads the same documents as an objective that has no pairs, without requiring its fields."""

    weighted: bool

    @property
    def fields(self) -> Mapping[str, Field]:
        return WEIGHTS if self.weighted else {}


class DrivenTrainer:
    """A model with its optimizer, on the backend and the layout of a config. The config needs no `data.path`.

    Under torchrun, msrun or srun, every rank creates it and makes the same calls with the same records. Records have
    the formats of the data files, and may contain arrays and tensors.
    """

    def __init__(self, config: ConfigLike, *overrides: str) -> None:
        problems: list[str] = []
        loaded = load_leniently([*as_arguments(config), *overrides], problems, {"data.path": "-"})
        raise_problems(problems)
        assert loaded
        if (overlong := loaded[0].data.overlong) not in ("auto", "error"):
            raise InputError(f"data.overlong is {overlong}, but a Trainer never shortens or drops a record.")
        trainable = TrainableModel.of(loaded[0])
        settings, model, source = trainable.config, trainable.model, trainable.source
        parallel, train, stored = settings.parallel, settings.train, None
        if settings.model.init == "pretrained":
            stored = PretrainedWeights(source := source.fetch_weights(), model)
        if trainable.adapter:
            trainable.adapter.check_base(model, stored)
        mesh = join(partial(dims_of, parallel), timeout=train.timeout, deterministic=train.deterministic, facts={})
        dtype = mesh.backend.choose_dtype(train.dtype)
        self.config = resolve(settings, train={"dtype": dtype}, parallel={"dp": mesh.dims.dp})
        self.rank, self._warned = mesh.rank, set[str]()
        self._warn([*loaded[1], *trainable.warnings])
        self._origin = BaseModel(self.config, source, adapter=trainable.adapter)
        metadata = RunMetadata(mesh.backend.name, dict(mesh.backend.versions), "", dotted(self.config))
        self._checkpoints = CheckpointManager(CheckpointDir(Path()), mesh, metadata, None)
        if saved := self._checkpoints.find("never" if train.resume == "auto" else train.resume, print):
            saved.require(model.trained_shapes)
        self.steps = saved.manifest.step if saved else 0
        """The number of calls of `step` so far, including those before the checkpoint in `train.resume`."""
        self._trainer = engine.Trainer(model, mesh, self.config, dtype, stored, trainable.adapter, saved)
        tokenizer = LazyTokenizer(partial(source.tokenizer, model))
        self._encoder = RecordEncoder(settings.data, model.vocabulary, tokenizer, self._trainer.objective)

    def log_probs(self, records: Records) -> list[NDArray[np.float32]]:
        """Return, for each document, the log-probability of each of its targets. A pair is two documents."""
        objective = self._trainer.objective
        if objective.head != "lm":
            raise InputError("log_probs needs an LM head, and this objective's model has a score head.")
        scoring = DPO() if objective.pairs else _Scoring(weighted=LOSS_WEIGHTS in objective.fields)
        documents, _ = documents_of(records, replace(self._encoder, objective=scoring))
        edges = cumulative(np.array(list(map(len, documents))))
        slots = np.split(np.arange(edges[-1]), edges[1:-1])
        found = self._trainer.log_probs(self._micro_batches(with_field(documents, engine.SLOT, slots)), int(edges[-1]))
        return [found[own[document.targets != IGNORE]] for document, own in zip(documents, slots, strict=True)]

    def step(
        self, records: Records, *, lr: float | None = None, ref_log_probs: Sequence[ArrayLike] | None = None
    ) -> dict[str, float]:
        """Take one optimizer step on all the records, and return the metrics from before the update.

        `lr` defaults to `optim.lr`, with its schedule if `train.steps` is set. DPO needs `ref_log_probs`, which is what
        the reference model's `log_probs` returns for these records.
        """
        if lr is not None and not (isinstance(lr, Real) and 0 <= lr < math.inf):
            raise InputError(f"lr is {lr!r}, but must be a finite number that is at least 0.")
        documents, warnings = documents_of(records, self._encoder)
        self._warn(warnings)
        if self._trainer.objective.uses_reference:
            sums = reference_sums(ref_log_probs, documents)
            documents = with_field(documents, REFERENCE, map(np.full, map(len, documents), sums))
        elif ref_log_probs is not None:
            raise InputError("This objective takes no ref_log_probs argument. A rollout has it as a field.")
        optim, last, batches = self.config.optim, self.config.train.steps, self._micro_batches(documents)
        self.steps += 1
        if lr is None:
            lr = LRScheduler.of(optim, last).lr(min(self.steps, last)) if last else optim.lr
        result = self._trainer.step(batches, sum(document.target_count for document in documents), lr)
        return {"step": self.steps, **result._asdict(), "lr": lr, **self._trainer.metrics}

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the text model's tensors one at a time, named as in a Hugging Face checkpoint, with LoRA merged.

        Every rank must exhaust the iterator, but only rank 0 receives tensors.
        """
        trained, dtype = self._trainer.export(), self.config.train.dtype
        if self.rank:
            yield from trained
        elif self.config.lora.rank:
            with tempfile.TemporaryDirectory(prefix="xsp-") as name:
                write_result(adapter := Path(name, "adapter"), self._origin, trained, dtype)
                yield from merged_tensors(self.config, self._origin.source, adapter)
        else:
            yield from model_tensors(self._origin, trained, dtype)

    def export(self, folder: str | PathLike[str]) -> None:
        """Write a Hugging Face model, or a PEFT adapter, to a new or empty folder."""

        path = Path(folder)
        run_and_sync_errors(self._trainer.mesh, str if self.rank else partial(require_vacant, path))
        export_together(self._trainer, self._origin, path)

    def save(self, folder: str | PathLike[str]) -> Path:
        """Save a checkpoint in a subfolder of `folder`, and return it. `train.resume` takes that, under any layout."""
        checkpoints = CheckpointDir(Path(folder))
        vacant = partial(require_vacant, checkpoints.folder(self.steps))
        run_and_sync_errors(self._trainer.mesh, str if self.rank else vacant)
        return replace(self._checkpoints, checkpoints=checkpoints).save(self._trainer, self.steps)

    def close(self) -> None:
        """Close the process groups."""
        self._trainer.mesh.close()

    def _micro_batches(self, documents: Sequence[Pack]) -> list[Pack]:
        mesh, checksum = self._trainer.mesh, zlib.crc32(b"".join(each.input_ids.tobytes() for each in documents))
        if (mesh.gather_numbers([checksum]) != checksum).any():
            raise InputError("The ranks were given different batches. Pass the whole batch on every rank.")
        capacity, size = self.config.data.seq_len * self.config.train.micro_batch, self._trainer.objective.group_size
        step = StepDocuments.of(micro_batches_of(documents, size, capacity, mesh.dims.dp), capacity)
        return self._trainer.balancer.micro_batches(step, mesh.rank)

    def _warn(self, warnings: Sequence[str]) -> None:
        """Log each warning once, on rank 0. Its counts and record numbers differ between batches."""
        for warning in warnings:
            if not self.rank and (kind := re.sub(r"[\d,]+( records?)?|the first is ", "", warning)) not in self._warned:
                self._warned.add(kind)
                logging.getLogger(__name__).warning("xsp: warning: %s", warning)


Trainer = DrivenTrainer
