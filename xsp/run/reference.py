"""The reference model's log-probabilities for DPO. They are computed once, from the initial weights, and stored."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xsp.comm.control import run_and_sync_errors
from xsp.comm.mesh import Mesh
from xsp.data.dataset import PackedDataset
from xsp.data.packing.index import concat_ranges
from xsp.data.sampler import BatchSampler
from xsp.errors import InputError, reporting
from xsp.io.atomic import write_atomically
from xsp.layout.shard import Ints
from xsp.objectives.base import REFERENCE
from xsp.run.batches import Batches
from xsp.train.trainer import SLOT, Trainer

FORMAT = 1
"""A file has a little-endian float32 for each document of the packs, or NaN, followed by the SHA-256 of those bytes."""


@dataclass(frozen=True, eq=False)
class Reference:
    """Each document's log-probability, for the packs of `dataset` that the steps of `sampler` use."""

    dataset: PackedDataset
    sampler: BatchSampler
    name: str
    """The name of the file, which identifies the format, the model and the data."""
    values: NDArray[np.float32]

    @classmethod
    def of(cls, dataset: PackedDataset, sampler: BatchSampler, model_digest: str | None) -> "Reference":
        """Return a reference of which no value is known yet."""
        key = hashlib.sha256(f"{model_digest} {dataset.digest}".encode()).hexdigest()[:16]
        return cls(dataset, sampler, f"v{FORMAT}-{key}.bin", np.full(len(dataset.bounds) - 1, np.nan, np.float32))

    @property
    def attached(self) -> PackedDataset:
        """The dataset with the values as a field."""
        return replace(self.dataset, document_extras={REFERENCE: self.values})

    def missing_steps(self) -> list[int]:
        """Return the steps that have documents without a value. The first epoch has every document."""
        order = self.sampler
        steps = range(1, min(order.steps, order.steps_per_epoch) + 1)
        return [step for step in steps if self._unknown(order.packs(step))]

    def compute(self, trainer: Trainer, steps: Iterable[int]) -> None:
        """Fill in the values of `steps`, with a trainer that has the initial weights."""
        slots = np.zeros(len(self.values), np.int64)
        batches = Batches(replace(self.dataset, document_extras={SLOT: slots}), self.sampler)
        for step in steps:
            documents = self._documents(self.sampler.packs(step))
            slots[documents] = np.arange(len(documents))
            found = trainer.log_probs(batches.micro_batches(step, trainer.balancer, trainer.mesh.rank), len(documents))
            self.values[documents] = np.where(np.isnan(self.values[documents]), found, self.values[documents])

    def read(self, folder: Path, mesh: Mesh, warn: Callable[[str], None]) -> None:
        """Read the stored values on rank 0, if there are any, and give them to all ranks."""

        def load() -> None:
            with reporting(f"Cannot read {path}", InputError):
                stored = path.read_bytes() if path.exists() else b""
            if hashlib.sha256(body := stored[: self.values.nbytes]).digest() == stored[len(body) :]:
                self.values[:] = np.frombuffer(body, "<f4")
            elif stored:
                warn(f"{path} is corrupt, so its log-probabilities are computed again.")

        path, ops = folder / self.name, mesh.ops
        run_and_sync_errors(mesh, str if mesh.rank else load)
        own = ops.from_numpy(np.zeros_like(self.values) if mesh.rank else self.values.copy())
        self.values[:] = ops.to_numpy(mesh.world.all_reduce(own).wait())

    def write(self, folder: Path) -> None:
        body = self.values.astype("<f4").tobytes()
        with reporting(f"Cannot write the reference's log-probabilities to {folder}"):
            folder.mkdir(exist_ok=True)
            write_atomically(folder / self.name, body + hashlib.sha256(body).digest(), durable=True)

    def _unknown(self, packs: Sequence[int]) -> bool:
        return bool(np.isnan(self.values[self._documents(packs)]).any())

    def _documents(self, packs: Sequence[int]) -> Ints:
        firsts, numbers = self.dataset.first_bounds, np.array(packs, np.int64)
        return concat_ranges(firsts[numbers], firsts[numbers + 1] - firsts[numbers])
