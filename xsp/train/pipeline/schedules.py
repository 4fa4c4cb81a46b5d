"""The pipeline schedules, as the order of each stage's passes: 1F1B, interleaved 1F1B and zero-bubble (ZB-H1)."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from xsp.layout.dims import ZERO_BUBBLE, ParallelDims
from xsp.layout.shard import even_split


class Kind(Enum):
    """What a pass computes."""

    FORWARD = "F"
    BACKWARD = "B"
    WEIGHTS = "W"
    """The weight gradients that a zero-bubble schedule leaves out of the backward pass."""


class Pass(NamedTuple):
    """One kind of computation on one micro-batch."""

    kind: Kind
    batch: int
    chunk: int
    """The virtual stage, counted over the whole model. It is on the stage `chunk % pp`."""


class Schedule(NamedTuple):
    """The passes of one step. Each of the `stages` holds `chunks` virtual stages."""

    stages: int
    batches: int
    chunks: int = 1
    splits_backward: bool = False
    forward_only: bool = False

    @classmethod
    def of(cls, dims: ParallelDims, batches: int, *, forward_only: bool = False) -> "Schedule":
        splits = dims.pp_schedule == ZERO_BUBBLE and not forward_only
        return cls(dims.pp, batches, dims.pp_chunks, splits, forward_only)

    @property
    def last_chunk(self) -> int:
        return self.stages * self.chunks - 1

    def source(self, work: Pass) -> Pass | None:
        """Return the pass whose result `work` needs."""
        kind, batch, chunk = work
        if kind is Kind.FORWARD:
            return Pass(kind, batch, chunk - 1) if chunk else None
        if kind is Kind.WEIGHTS:
            return Pass(Kind.BACKWARD, batch, chunk)
        return Pass(kind, batch, chunk + 1) if chunk < self.last_chunk else Pass(Kind.FORWARD, batch, chunk)

    def passes(self, stage: int) -> Iterator[Pass]:
        """Yield a stage's passes: some forward passes as a warm-up, and then one forward and one backward in turn."""
        # A group of micro-batches passes through one virtual stage before the next. It must be able to fill the
        # pipeline, so the micro-batches that pp leaves over make the groups larger and do not form their own.
        groups = [group for (group,) in even_split(self.batches, max(self.batches // self.stages, 1))]
        own, later = range(stage, self.last_chunk + 1, self.stages), self.stages - stage - 1
        forward = [Pass(Kind.FORWARD, batch, chunk) for group in groups for chunk in own for batch in group]
        if self.forward_only:
            yield from forward
            return
        backward = [Pass(Kind.BACKWARD, batch, chunk) for group in groups for chunk in own[::-1] for batch in group]
        weights = [work._replace(kind=Kind.WEIGHTS) for work in backward if self.splits_backward]
        warmup = later if self.chunks == 1 else 2 * later + (self.chunks - 1) * len(groups[0])
        yield from forward[:warmup]
        for number, work in enumerate(backward):
            yield from forward[warmup + number : warmup + number + 1]
            yield work
            # A stage stays `stage` weight passes behind, and catches up while the earlier stages finish.
            yield from weights[number - stage : number - stage + 1] if number >= stage else ()
        yield from weights[max(len(weights) - stage, 0) :]
