"""The memory, FLOPs and communication volume of one step, computed from dry runs of its ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xsp.api.backend import Work
from xsp.comm.flight_recorder import CollectiveRecord
from xsp.comm.mesh import Channel
from xsp.layout.dims import WORLD
from xsp.run.diagnostics import LOADING
from xsp.run.job import resolve
from xsp.tools.check.request import CheckRequest, Findings
from xsp.tools.check.run import dry_run_ranks, representative_ranks
from xsp.tools.dryrun import DryRun, PeakMemory
from xsp.tools.plan import time_model
from xsp.train.balance.assignment import share_of
from xsp.train.pipeline.simulator import batches_until_peak

_MAX_BLOCK_PASSES = 1200
"""The largest value of blocks x ranks x micro-batches that is dry-run completely, which takes about 15 seconds."""
_AXES = ("dp", "sp", "tp", "pp", "ep", "world")


@dataclass(frozen=True)
class StepMemory:
    """The peak bytes of tensors in a step, beside the memory of the device."""

    peak: int
    capacity: int | None
    stages: list[PeakMemory]
    """For each pipeline stage, the peak of the rank that needs the most memory."""

    @classmethod
    def of(cls, request: CheckRequest, dry_runs: Mapping[int, DryRun]) -> "StepMemory":
        ascending = sorted(
            (run.peak for run in dry_runs.values()), key=lambda peak: (peak.stage, peak.total, -peak.rank)
        )
        stages = list({peak.stage: peak for peak in ascending}.values())
        return cls(max(peak.total for peak in stages), request.target.memory, stages)


@dataclass(frozen=True)
class StepTraffic:
    """The bytes that all ranks together send in a step, in total and by parallel axis."""

    step: int
    exact: bool
    """Whether the dry runs covered every rank and micro-batch."""
    total: int
    axes: dict[str, int]

    @classmethod
    def of(cls, request: CheckRequest, step: int, dry_runs: Mapping[int, DryRun]) -> "StepTraffic":
        dims, batches = request.dims, len(request.sampler.micro_batches(step, 0))
        totals: Counter[str] = Counter()
        for stage in range(dims.pp):
            ranks = [rank for rank in dry_runs if dims.index("pp", rank) == stage]
            own, scale = [_sent(dry_runs[rank], batches) for rank in ranks], _token_ratio(request, step, ranks)
            for axis in _AXES:
                total = sum(sent[axis] for sent in own) * (dims.world // dims.pp) // len(own)
                # The traffic of activations grows with a rank's tokens, but the traffic of weights does not.
                totals[axis] += total if axis in ("dp", "world") or scale == 1 else round(total * scale)
        exact = len(dry_runs) == dims.world and all(_batches_run(run) == batches for run in dry_runs.values())
        return cls(step, exact, totals.total(), {axis: totals[axis] for axis in _AXES})


def busiest_work(request: CheckRequest, step: int, dry_runs: Mapping[int, DryRun]) -> Work:
    """Return the work of one step on the rank with the longest estimated compute time."""
    batches, hardware = len(request.sampler.micro_batches(step, 0)), request.target.hardware
    return max(
        (_work(own, batches) for own in dry_runs.values()), key=lambda work: time_model.compute_seconds(work, hardware)
    )


def _work(dry_run: DryRun, batches: int) -> Work:
    """Return the work of a step with `batches` micro-batches.

    Each micro-batch that the dry run skipped counts like the second to last, which also accumulates gradients.
    """
    done, phases = _batches_run(dry_run), [phase for phase in dry_run.phases if phase.place != LOADING]
    repeated = sum((phase.work for phase in phases if phase.batch == done - 2), Work())
    return sum([*(phase.work for phase in phases), *[repeated] * (batches - done)], Work())


def first_step(request: CheckRequest) -> int:
    """Return the first step that has labels. Training skips a step in which all labels are ignored."""
    dataset, sampler = request.dataset, request.sampler
    return next(
        (n for n in range(1, sampler.steps + 1) if not dataset or dataset.target_counts[sampler.packs(n)].any()), 1
    )


def dry_run_step(request: CheckRequest, step: int, found: Findings) -> dict[int, DryRun]:
    """Dry-run `step`: completely for a small job, or else the first micro-batches of the representative ranks."""
    dims, sampler = request.dims, request.sampler
    if dims.world // dims.pp * len(sampler.micro_batches(step, 0)) * len(request.model.blocks) <= _MAX_BLOCK_PASSES:
        return dry_run_ranks(request, range(dims.world), found, step=step, complete=True)
    if step == 1:  # Only in step 1 does a smaller global batch start with the same packs.
        batch = min(sampler.global_batch, batches_until_peak(request.schedule) * dims.dp * sampler.micro_batch)
        request = replace(request, config=resolve(request.config, train={"global_batch": batch}))
    return dry_run_ranks(request, representative_ranks(dims), found, step=step, complete=step == 1)


def _token_ratio(request: CheckRequest, step: int, ranks: Sequence[int]) -> float:
    """Return the mean tokens per rank in `step`, divided by the mean tokens of `ranks`."""
    documents, dims = request.documents(step), request.dims
    tokens, rounds = request.balancer.work(documents).tokens, request.balancer.rounds(documents)
    shares = (share_of(own, dims.position(rank)) for own in rounds for rank in ranks)
    held = sum(sum(tokens[n] for n in share.examples) / share.degree for share in shares)
    return sum(tokens) * len(ranks) / max(held * dims.dp * dims.sp, 1)


def _batches_run(dry_run: DryRun) -> int:
    return 1 + max(phase.batch for phase in dry_run.phases)


def _sent(dry_run: DryRun, batches: int) -> Counter[str]:
    """Return the bytes per axis that a rank sends in a step with `batches` micro-batches.

    For activations, each skipped micro-batch counts as the mean of all that ran except the last. For weights and
    gradients it counts like the second to last, because the first has extra all-gathers and the last extra reductions.
    """
    done = _batches_run(dry_run)
    sent: Counter[str] = Counter()
    repeated: Counter[str] = Counter()
    for phase in dry_run.phases:
        for entry in phase.collectives:
            sent[_axis(entry)] += entry.sent
            if entry.channel == Channel.WEIGHTS.value:
                repeated[_axis(entry)] += entry.sent * (done - 1) * (phase.batch == done - 2)
            elif phase.batch < done - 1 and entry.group != str(WORLD):
                repeated[_axis(entry)] += entry.sent
    return sent + Counter({axis: size * (batches - done) // (done - 1) for axis, size in (+repeated).items()})


def _axis(entry: CollectiveRecord) -> str:
    """Return the axis of a collective. Weights and gradients count as dp, though their groups include sp and tp."""
    if entry.channel != Channel.WEIGHTS.value:
        return entry.group
    return {str(WORLD): "world", "tied stages": "pp"}.get(entry.group, "dp")
