"""A dataset's steps as micro-batches: the sampler chooses each step's packs, and the balancer deals their documents."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xsp.data.dataset import PackedDataset
from xsp.data.packing.index import concat_ranges
from xsp.data.sampler import BatchSampler
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints
from xsp.train.balance.balancer import Balancer, StepDocuments


@dataclass(frozen=True, eq=False)
class Batches:
    """The steps of `sampler` over `dataset`."""

    dataset: PackedDataset
    sampler: BatchSampler

    def micro_batches(self, step: int, balancer: Balancer, rank: int) -> list[Pack]:
        return balancer.micro_batches(self.documents(step), rank)

    def targets(self, step: int) -> int:
        return int(self.dataset.target_counts[self.sampler.packs(step)].sum())

    def documents(self, step: int) -> StepDocuments:
        """Describe a step without reading a token. A pack's targets are assumed to be spread evenly over it."""
        dataset, firsts, rounds = self.dataset, self.dataset.first_bounds, self.sampler.rounds(step)
        counts = [[int(self._sizes[packs].sum()) for packs in concurrent] for concurrent in rounds]
        packs = np.array([pack for concurrent in rounds for own in concurrent for pack in own], np.int64)
        numbers = concat_ranges(firsts[packs], self._sizes[packs])
        lengths = dataset.bounds[numbers + 1] - dataset.bounds[numbers]
        density = np.repeat(dataset.target_counts[packs] / self._tokens[packs], self._sizes[packs])
        return StepDocuments(lengths, lengths * density, counts, self._budget, lambda own: dataset.select(numbers[own]))

    @cached_property
    def _sizes(self) -> Ints:
        return np.diff(self.dataset.first_bounds)

    @cached_property
    def _tokens(self) -> Ints:
        return self.dataset.token_counts

    @cached_property
    def _budget(self) -> int:
        return int(self._tokens.max()) * self.sampler.micro_batch
