"""`parallel.balance`: from a step's packs to each rank's micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from xsp.comm.mesh import Channel
from xsp.config.schema import Config
from xsp.layout.dims import GroupSpec, ParallelDims
from xsp.layout.hardware import Hardware
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints
from xsp.nn.model import Model
from xsp.objectives.registry import objective_of
from xsp.train.balance.assignment import Round, Share, StepWork, share_of
from xsp.train.balance.costs import CostModel


@dataclass(frozen=True, eq=False)
class StepDocuments:
    """The documents of a step, as whole packs would run them: by micro-batch, and then by dp rank."""

    lengths: Ints
    targets: NDArray[np.float64]
    """The number of targets in each document. It may be an estimate, but must be the same on all ranks."""
    counts: Sequence[Sequence[int]]
    """For each micro-batch, the number of documents on each dp rank."""
    budget: int
    """The most tokens that a micro-batch of whole packs can have in any step."""
    read: Callable[[Ints], Pack]
    """Returns the documents with these numbers."""

    @classmethod
    def of(cls, packs: Sequence[Sequence[Pack]], budget: int) -> "StepDocuments":
        """Describe packs that are in memory. `packs` has each dp rank's pack for each micro-batch."""
        whole = Pack.join([pack for concurrent in packs for pack in concurrent if len(pack)])
        counts = [[len(pack.cu_seqlens) - 1 for pack in concurrent] for concurrent in packs]
        return cls(np.diff(whole.cu_seqlens), whole.document_targets.astype(np.float64), counts, budget, whole.select)


@dataclass(frozen=True, eq=False)
class Balancer:
    """Deals the documents of a job's steps. All ranks get the same result without communicating."""

    model: Model
    config: Config
    dims: ParallelDims
    dtype: str
    hardware: Hardware

    @cached_property
    def costs(self) -> CostModel:
        return CostModel.of(self.model, self.dims, self.config.train.recompute, self.dtype, self.hardware)

    def work(self, documents: StepDocuments) -> StepWork:
        """Return the step's examples with their costs."""
        size, seconds = self._group_size, self.costs.seconds(documents.lengths, documents.targets)
        tokens, times = (values.reshape(-1, size).sum(1).tolist() for values in (documents.lengths, seconds))
        lockstep = self.config.parallel.zero >= 2 or self.dims.ep > 1 or self.dims.pp > 1
        return StepWork(tokens, times, self.costs, self.dims, documents.budget, lockstep)

    def rounds(self, documents: StepDocuments) -> list[Round]:
        """Return the assignment that `parallel.balance` selects."""
        numbers, sp, size = count(), self.dims.sp, self._group_size
        given = [
            [Share(index * sp, sp, list(islice(numbers, own // size))) for index, own in enumerate(concurrent)]
            for concurrent in documents.counts
        ]
        return self.work(documents).balanced(given) if is_balanced(self.config, self.dims) else given

    def micro_batches(self, documents: StepDocuments, rank: int) -> list[Pack]:
        position = self.dims.position(rank)
        return [self.read(documents, share_of(shares, position)) for shares in self.rounds(documents)]

    def read(self, documents: StepDocuments, share: Share) -> Pack:
        """Return the pack of a share, with the size of its sp group."""
        size = self._group_size
        numbers = (np.array(share.examples, np.int64)[:, None] * size + np.arange(size)).ravel()
        return replace(documents.read(numbers), sp=share.degree)

    @cached_property
    def _group_size(self) -> int:
        return objective_of(self.config.objective).group_size


def is_balanced(config: Config, dims: ParallelDims) -> bool:
    """Return whether a job deals documents. A single sp group has nothing to gain, since attention balances itself."""
    return config.parallel.balance == "auto" and dims.dp * dims.pp > 1


def balance_groups(config: Config, dims: ParallelDims) -> list[tuple[Channel, GroupSpec]]:
    """Return the sp groups of all sizes that the job's micro-batches may use."""
    return [(Channel.ACTIVATIONS, dims.sp_group(degree)) for degree in dims.sp_degrees if is_balanced(config, dims)]
