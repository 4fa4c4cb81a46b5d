"""Running one training step, and measuring its time, throughput, memory and MFU."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from xsp.data.dataset import PackedDataset
from xsp.data.sampler import BatchSampler
from xsp.layout.hardware import peak_flops
from xsp.nn.flops import Flops
from xsp.nn.model import Model
from xsp.run.batches import Batches
from xsp.run.metrics import Metrics
from xsp.run.prefetch import Prefetcher
from xsp.train.trainer import Trainer


class StepRunner:
    """Loads each step's micro-batches, passes them to the trainer, and collects the step's metrics."""

    def __init__(self, trainer: Trainer, model: Model, dataset: PackedDataset, sampler: BatchSampler) -> None:
        self._trainer, self._mesh = trainer, trainer.mesh
        self._dataset, self._sampler, self._token_counts = dataset, sampler, dataset.token_counts
        self._flops = Flops.of(model)
        self._peak = peak_flops(self._mesh.backend.device.card_name, trainer.optimizer.dtype)
        load = partial(Batches(dataset, sampler).micro_batches, balancer=trainer.balancer, rank=self._mesh.rank)
        self.prefetcher = Prefetcher(load, sampler.steps, model, self._mesh, trainer.optimizer.dtype)

    def run(self, step: int, lr: float, stopping: Callable[[], bool]) -> tuple[Metrics, bool]:
        """Run one step. Return its metrics, and whether `stopping()` is true on any rank at the end of the step."""
        mesh, dataset = self._mesh, self._dataset
        start, sent_before = time.perf_counter(), mesh.bytes_sent
        packs = self._sampler.packs(step)
        tokens, targets = int(self._token_counts[packs].sum()), int(dataset.target_counts[packs].sum())
        own_packs = self.prefetcher.take(step)
        data_seconds = time.perf_counter() - start
        with mesh.comm_timer.measure() as waited:
            result = self._trainer.step(own_packs, targets, lr)
            sent = mesh.bytes_sent - sent_before
            load, peak = self._trainer.expert_load(), mesh.backend.device.peak_memory()
            usage = mesh.gather_numbers([peak, sent, stopping(), load])
        seconds = time.perf_counter() - start
        metrics = Metrics(
            step=step,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=lr,
            tokens=tokens,
            targets=targets,
            seconds=seconds,
            compute_seconds=seconds - waited.seconds - data_seconds,
            wait_seconds=waited.seconds,
            data_seconds=data_seconds,
            peak_memory=int(usage[:, 0].max()),
            bytes_sent=int(usage[:, 1].sum()),
            tokens_per_second=tokens / seconds,
            mfu=self._mfu(packs, targets, seconds),
            expert_load=float(usage[:, 3].max()) or None,
            objective=self._trainer.metrics,
        )
        return metrics, bool(usage[:, 2].any())

    def _mfu(self, packs: list[int], targets: int, seconds: float) -> float | None:
        """Return the step's MFU on rank 0. All devices are assumed to be of the same type as rank 0's."""
        if self._mesh.rank or not self._peak:
            return None
        bounds, firsts = self._dataset.bounds, self._dataset.first_bounds
        lengths = np.concatenate([np.diff(bounds[firsts[n] : firsts[n + 1] + 1]) for n in packs])
        return self._flops.step(lengths, targets) / (seconds * self._peak * self._mesh.dims.world)
