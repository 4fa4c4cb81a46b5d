"""The batch sampler: it shuffles the packs, and assigns them to steps, data-parallel ranks and micro-batches."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from xsp.config.schema import Config
from xsp.errors import InputError
from xsp.layout.shard import Ints

PACKING = 0
"""The random stream that shuffles the documents before packing. Epoch n shuffles its packs with stream n, from 1."""


def permutation(count: int, seed: int, stream: int) -> Ints:
    """Return a random permutation that depends only on the seed and the number of the random stream."""
    # NumPy guarantees the same raw PCG64 bits in all versions, but not the same result from Generator.permutation.
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream,)))
    return np.argsort(bits.random_raw(count), kind="stable").astype(np.int64)


_epoch_order = lru_cache(maxsize=1)(permutation)


@dataclass(frozen=True)
class BatchSampler:
    """Maps a step to its packs. It has no state, so ranks need not communicate, and a run can resume at any step."""

    pack_count: int
    global_batch: int
    micro_batch: int
    dp: int
    steps: int
    seed: int | None
    """The shuffling seed, or None to keep the packs in order."""

    @classmethod
    def of(cls, config: Config, packs: int, dp: int) -> "BatchSampler":
        """Return the sampler for a job that has this many packs and data-parallel ranks."""
        train = config.train
        batch = dp * train.micro_batch if train.global_batch == "auto" else train.global_batch
        for name, count in {"The number of packs": packs, "parallel.dp": dp, "train.global_batch": batch}.items():
            if count < 1:
                raise InputError(f"{name} is {count}, but a step needs at least 1.")
        steps = train.steps or train.epochs * _ceil_div(packs, batch)
        return cls(packs, batch, train.micro_batch, dp, steps, train.seed if config.data.shuffle else None)

    @property
    def steps_per_epoch(self) -> int:
        return _ceil_div(self.pack_count, self.global_batch)

    def packs(self, step: int) -> list[int]:
        """Return the global batch of `step`, which starts at 1. It does not depend on the parallel layout."""
        if not 1 <= step <= self.steps:
            raise IndexError(f"Step {step} is outside the run's steps, 1 to {self.steps}.")
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        order = range(self.pack_count) if self.seed is None else _epoch_order(self.pack_count, self.seed, epoch + 1)
        return [int(pack) for pack in order[batch * self.global_batch : (batch + 1) * self.global_batch]]

    def micro_batches(self, step: int, dp_index: int) -> list[list[int]]:
        """Return one rank's micro-batches of `step`.

        All ranks get the same number of micro-batches, so that their collectives match. Some may be empty.
        """
        if not 0 <= dp_index < self.dp:
            raise IndexError(f"The data-parallel index {dp_index} is outside 0 to {self.dp - 1}.")
        packs, size = self.packs(step), self.micro_batch
        own = packs[dp_index :: self.dp]
        return [own[index * size : (index + 1) * size] for index in range(_ceil_div(len(packs), self.dp * size))]

    def rounds(self, step: int) -> list[tuple[list[int], ...]]:
        """Return, for each micro-batch of `step`, the packs of every data-parallel rank."""
        return list(zip(*(self.micro_batches(step, index) for index in range(self.dp)), strict=True))


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)
