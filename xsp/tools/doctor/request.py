"""The input of `xsp doctor`: a parallel layout, and optionally a model and its data."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from xsp.api.discovery.select import check_backend
from xsp.comm.mesh import Channel
from xsp.config.load import load_leniently
from xsp.config.schema import Config
from xsp.errors import InputError, raise_problems
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.source import ModelSource
from xsp.launch import Launch
from xsp.layout.dims import DP_SP, GroupSpec, ParallelDims
from xsp.layout.pack import Pack, pack
from xsp.nn.model import Model
from xsp.run.job import Job, dims_of, ranks_to_run
from xsp.run.trainable import TrainableModel, build_base, with_trainable
from xsp.tools.doctor import installed
from xsp.train.balance.balancer import balance_groups
from xsp.train.optim.zero import ZeroConfig
from xsp.train.trainer import check_layout

_ABSENT = "absent"
_TIMEOUT = 120.0
"""The default timeout in seconds. It is shorter than in training, as a user is waiting. HCCL accepts no less."""


@dataclass(frozen=True)
class DoctorRequest:
    """What `xsp doctor` tests. `source` is None if the user named no model."""

    config: Config
    dims: ParallelDims
    timeout: float
    source: ModelSource | None = None
    packs: tuple[Pack, ...] = ()
    """The first micro-batch of each dp rank. It is empty if the user named no data."""

    @classmethod
    def of(cls, arguments: Sequence[str], launch: Launch | None) -> "DoctorRequest":
        """Build the request from the command's config file and overrides."""
        config = _load(arguments)
        no_model, no_data = config.model.path == _ABSENT, config.data.path == _ABSENT
        dims = dims_of(config.parallel, ranks_to_run(config.parallel, launch) or _default_world(config, no_model))
        check_backend(dims.world)
        request = cls(config, dims, config.train.timeout if "timeout" in config.train.model_fields_set else _TIMEOUT)
        if no_model:
            if not no_data:
                raise InputError("data.path is set, but model.path is not. Set both to test the job's collectives.")
            ZeroConfig.of(config.parallel, dims)
            return request
        if no_data:
            trainable = TrainableModel.of(config)
            request = replace(request, config=trainable.config, source=trainable.source)
            check_layout(trainable.model, config, dims)
            return request
        job = Job.prepare(config, dims)
        first_batches = (job.sampler.micro_batches(1, index)[0] for index in range(dims.dp))
        packs = tuple(Pack.join([job.dataset[number] for number in numbers]) for numbers in first_batches)
        return replace(
            request,
            config=config.model_copy(
                update={"model": job.config.model, "lora": job.config.lora, "objective": job.config.objective}
            ),
            source=job.source,
            packs=packs,
        )

    @property
    def settings(self) -> HFConfig:
        assert self.source is not None
        return self.source.settings(self.config.model.overrides)

    @property
    def model(self) -> Model:
        assert self.source is not None
        return with_trainable(build_base(self.source, self.config), self.config)

    def groups(self) -> list[tuple[Channel, GroupSpec]]:
        """Return the process groups for the weights and for `parallel.balance`, which a mesh lacks by default."""
        sharding = ZeroConfig.of(self.config.parallel, self.dims)
        if self.source:
            return [*sharding.groups(self.model, self.dims), *balance_groups(self.config, self.dims)]
        return [(Channel.WEIGHTS, group_spec) for group_spec in sharding.shard_and_replica_groups(DP_SP, self.dims)]

    def pack(self, rank: int) -> Pack:
        """Return the micro-batch for the dry run on `rank`: its first real one, or else full packs of zeros."""
        if self.packs:
            # MoE token dispatch crosses dp ranks, and a dry run assumes that the other ranks have this rank's pack.
            return self.packs[self.dims.index("dp", rank) if self.dims.ep == 1 else 0]
        return pack([{"input_ids": np.zeros(self.config.data.seq_len, np.int64)}] * self.config.train.micro_batch)

    def summary(self) -> dict[str, str]:
        """Return everything that determines a rank's collectives, except paths, which may differ by node."""
        config = self.config
        packs = [(part.cu_seqlens.tolist(), part.target_count) for part in self.packs]
        train_keys = "dtype", "recompute", "micro_batch", "mlp_tile"
        keys = config.parallel.model_dump() | self.dims.degrees
        return {
            **{f"parallel.{key}": str(value) for key, value in keys.items()},
            **{f"train.{key}": str(getattr(config.train, key)) for key in train_keys},
            **{f"lora.{key}": str(getattr(config.lora, key)) for key in ("rank", "targets", "dropout")},
            **{f"moe.{key}": str(value) for key, value in config.moe.model_dump().items()},
            "data.seq_len": str(config.data.seq_len),
            "the model's config": _digest([self.source.config, config.model.overrides]) if self.source else "absent",
            "the first packs": _digest(packs) if packs else "absent",
        }


def _load(arguments: Sequence[str]) -> Config:
    """Load the config. Unlike training, the doctor does not need model.path and data.path."""
    problems: list[str] = []
    loaded = load_leniently(arguments, problems, {"model.path": _ABSENT, "data.path": _ABSENT})
    raise_problems(problems)
    assert loaded
    return loaded[0]


def _default_world(config: Config, no_model: bool) -> int | None:
    """Return the world size for a request with no model and no degrees: one rank per device, or two ranks on a CPU."""
    if not no_model or config.parallel.model_fields_set & ParallelDims().degrees.keys():
        return None
    if devices := installed.device_count():
        return devices
    try:
        check_backend(2)
    except InputError:
        return 1
    return 2


def _digest(value: object) -> str:
    return f"checksum {zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()):08x}"
