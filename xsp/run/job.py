"""Preparing a training job: all the validation, tokenization and downloads that need no framework or device."""

import hashlib
import json
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from xsp.checkpoint.shards import CheckpointReader
from xsp.comm.mesh import Mesh
from xsp.comm.startup import join
from xsp.config.schema import Config, ParallelConfig, ProfileConfig
from xsp.data.dataset import PackedDataset
from xsp.data.sampler import BatchSampler
from xsp.errors import InputError
from xsp.formatting import counted
from xsp.hub.digest import model_digest
from xsp.hub.export_files.files import ExportFiles
from xsp.hub.peft.adapter import PeftAdapter
from xsp.hub.source import ModelSource
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.io.cache import expanded
from xsp.launch import Launch
from xsp.layout.dims import ParallelDims
from xsp.nn.model import Model
from xsp.objectives.registry import objective_of
from xsp.run.data import DataPreparer, resolved_data
from xsp.run.export import BaseModel
from xsp.run.metadata import MODEL_PATHS, dotted
from xsp.run.metrics import check_metric_names
from xsp.run.teacher import fetch_teacher
from xsp.run.trainable import TrainableModel
from xsp.train.trainer import Trainer, check_layout

_JOB, _DATASETS = "job.pickle", ("dataset", "eval_data")
_PATHS = (*MODEL_PATHS, "model.chat_template", "data.path", "data.eval_path", "output.dir", "train.resume")
_MAX_LOCAL_RANKS = 64


@dataclass(frozen=True)
class Job:
    """A validated config, together with the model source and the packed datasets that it names."""

    config: Config
    """The config with absolute paths, and with `auto` resolved wherever the value does not depend on the device."""
    dims: ParallelDims
    source: ModelSource
    dataset: PackedDataset
    export_files: ExportFiles | None = None
    """The files of an export, besides the weights. `fetched` sets them."""
    adapter: PeftAdapter | None = None
    """The PEFT adapter that `lora.path` names."""
    eval_data: PackedDataset | None = None
    model_digest: str | None = None
    """The hash of the initial weights and the model's config. `fetched` sets it."""
    base_digest: str = ""
    """The same hash without the adapter and the teacher, if the job has one. `fetched` sets it."""
    warnings: Sequence[str] = ()
    """The warnings about the model and the data."""

    @classmethod
    def prepare(cls, config: Config, dims: ParallelDims) -> "Job":
        """Validate the model's config, LoRA and the layout, then read the data. `fetched` gets the weights later."""
        trainable = TrainableModel.of(config)
        config, source, adapter = trainable.config, trainable.source, trainable.adapter
        check_layout(trainable.model, config, dims)
        check_metric_names(objective_of(config.objective).metrics)
        data = DataPreparer(config, source, trainable.model).all()
        sampler = BatchSampler.of(config, len(data.dataset), dims.dp)
        check_profile(config.profile, sampler.steps, dims.world)
        resume, template = config.train.resume, config.model.chat_template
        teacher = getattr(config.objective, "teacher", None)
        resolved = resolve(
            config,
            objective={"teacher": str(expanded(teacher))} if teacher and expanded(teacher).exists() else {},
            model={
                "path": str(expanded(source.name)) if expanded(source.name).exists() else source.name,
                "chat_template": template and str(expanded(template)),
            },
            data=resolved_data(config.data),
            parallel={"dp": dims.dp},
            train={
                "global_batch": sampler.global_batch,
                "resume": resume if resume in ("auto", "never") else str(expanded(resume)),
            },
            output={"dir": str(expanded(config.output.dir))},
        )
        warnings = [*trainable.warnings, *data.warnings]
        return cls(resolved, dims, source, data.dataset, adapter=adapter, eval_data=data.eval_data, warnings=warnings)

    @property
    def base_model(self) -> BaseModel:
        return BaseModel(self.config, self.source, self.export_files, self.adapter)

    @property
    def sampler(self) -> BatchSampler:
        return BatchSampler.of(self.config, len(self.dataset), self.dims.dp)

    def fetched(self) -> "Job":
        """Return this job with the model's remaining files downloaded, and the weights' names and shapes checked."""
        source, model, stored = self.source, self.base_model.model, None
        if self.base_model.pretrained:
            source = source.fetch_weights()
            stored = PretrainedWeights(source, model)
        if self.adapter:
            self.adapter.check_base(model, stored)
        digest = model_digest(source, stored, self.adapter)
        if teacher := objective_of(self.config.objective).teacher_path:
            digest = hashlib.sha256((digest + fetch_teacher(teacher, model.vocabulary, self.dims)).encode()).hexdigest()
        return replace(
            self,
            source=source,
            export_files=ExportFiles.of(source, model, self.config.model.overrides),
            model_digest=digest,
            base_digest=model_digest(source, stored, None) if self.adapter or teacher else "",
        )

    def join(self) -> Mesh:
        """Join the other ranks, check that all have the same job, and return this rank's mesh."""
        parallel, train = self.config.parallel, self.config.train
        # Paths are not compared, because nodes may mount the same files at different paths.
        facts = {key: json.dumps(value) for key, value in dotted(self.config).items() if key not in _PATHS}
        digests = {
            "model": self.model_digest,
            "data": self.dataset.digest,
            "validation data": self.eval_data and self.eval_data.digest,
        }
        facts |= {f"the {of}'s checksum": str(digest)[:8] for of, digest in digests.items()}
        return join(partial(dims_of, parallel), timeout=train.timeout, deterministic=train.deterministic, facts=facts)

    def trainer(
        self, mesh: Mesh, dtype: str, model: Model | None = None, saved: CheckpointReader | None = None
    ) -> Trainer:
        """Build a trainer from the initial weights, or from the checkpoint `saved`.

        `model` replaces the job's own model, and must have the same parameters.
        """
        model = model or self.base_model.model
        stored = PretrainedWeights(self.source, model) if self.base_model.pretrained else None
        return Trainer(model, mesh, self.config, dtype, stored, self.adapter, saved)

    def save(self, folder: Path) -> None:
        """Write the job for `open` in child ranks.

        The job is pickled, so other users must not have write access to `folder`.
        """
        for name in _DATASETS:
            if dataset := getattr(self, name):
                dataset.save(folder / name)
        rest = {name: value for name, value in vars(self).items() if name not in _DATASETS}
        (folder / _JOB).write_bytes(pickle.dumps(rest))

    @classmethod
    def open(cls, folder: Path) -> "Job":
        """Read a job that `save` wrote."""
        datasets: dict[str, Any] = {
            name: PackedDataset.open(folder / name) for name in _DATASETS if (folder / name).exists()
        }
        return cls(**datasets, **pickle.loads((folder / _JOB).read_bytes()))


def resolve(config: Config, **sections: dict[str, Any]) -> Config:
    """Return a copy of `config` in which some keys of the named sections are replaced."""
    return Config.model_validate({name: old | sections.get(name, {}) for name, old in config.model_dump().items()})


def ranks_to_run(parallel: ParallelConfig, launch: Launch | None) -> int | None:
    """Return the world size from the launcher or from `parallel.world`, or None if the degrees determine it."""
    world = parallel.ranks(launch.world if launch else None)
    if not launch and world and world > _MAX_LOCAL_RANKS:
        raise InputError(
            f"The config is for {world:,} ranks (parallel.world, or MindFormers' rank_size), which is too many to "
            "start on one machine. Start it with torchrun, msrun or srun, set a smaller parallel.world, or try "
            "xsp check."
        )
    return world


def dims_of(parallel: ParallelConfig, world: int | None) -> ParallelDims:
    """Return the parallel degrees for `world` ranks, or for the fewest possible ranks if `world` is None."""
    dp = None if parallel.dp == "auto" else parallel.dp
    others = parallel.model_dump(include={"sp", "tp", "pp", "ep", "attention", "tp_sequence_parallel", "order"})
    others["ring"] = None if parallel.ring == "auto" else parallel.ring
    others["pp_layers"] = None if parallel.pp_layers == "auto" else parallel.pp_layers
    others |= parallel.model_dump(include={"pp_schedule", "pp_chunks"}) if parallel.pp > 1 else {}
    min_dp = parallel.ep // math.gcd(parallel.ep, parallel.sp)
    return ParallelDims(dp=dp or min_dp, **others) if world is None else ParallelDims.fit(world, dp=dp, **others)


def check_profile(profile: ProfileConfig, steps: int, world: int) -> None:
    """Reject `profile.steps` and `profile.ranks` if they name a step or a rank that the job does not have."""
    if (step := max(profile.steps, default=0)) > steps:
        raise InputError(f"profile.steps names step {step}, but the job has {counted(steps, 'step')}.")
    if (rank := max(profile.ranks)) >= world:
        raise InputError(f"profile.ranks names rank {rank}, but the job has {counted(world, 'rank')}, counted from 0.")
