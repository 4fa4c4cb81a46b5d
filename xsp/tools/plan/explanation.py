"""The facts that `xsp plan` reports on one layout: step counts, data statistics, sequence split, memory and traffic.

The fields of these classes become the keys of `xsp plan --json`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from xsp.api.backend import Work
from xsp.layout.dims import SP, TP, RankCoord
from xsp.run.data import DataPreparer
from xsp.run.job import resolve
from xsp.sequence.attention import AttentionWork
from xsp.sequence.planner.mask import Mask
from xsp.sequence.planner.plan import Plan, Tiles
from xsp.tools.check.report import warnings
from xsp.tools.check.request import CheckRequest, Findings
from xsp.tools.dryrun import DryRun, PeakMemory
from xsp.tools.plan.extrapolation import Extrapolation, kinds_of
from xsp.tools.plan.step_time import StepTime, imbalance
from xsp.tools.plan.usage import StepMemory, StepTraffic, busiest_work, dry_run_step, first_step
from xsp.train.optim.lr_scheduler import LRScheduler
from xsp.train.pipeline.simulator import bubble

_MAX_SAMPLED_PACKS = 2000


@dataclass(frozen=True)
class RunLength:
    """The length of the run, of an epoch and of the warm-up. A value is None if it depends on data that is missing."""

    steps: int | None
    steps_per_epoch: int | None
    warmup_steps: int | None

    @classmethod
    def of(cls, request: CheckRequest) -> "RunLength":
        sampler, optim = request.sampler, request.config.optim
        known = bool(request.dataset or request.config.train.steps)
        return cls(
            sampler.steps if known else None,
            sampler.steps_per_epoch if request.dataset else None,
            LRScheduler.of(optim, sampler.steps).warmup_steps if known or not 0 < optim.warmup < 1 else None,
        )


@dataclass(frozen=True)
class DataStats:
    """Statistics of the packed training data."""

    summary: str
    """The line that `xsp train` prints, with the numbers of documents that were cut, truncated or dropped."""
    packs: int
    tokens: int
    targets: int
    unfilled: float
    """The fraction of `data.seq_len` that the packs leave unused, which other trainers would pad."""
    sampled_packs: int
    """The size of the evenly spaced sample of packs on which the following fields are computed."""
    documents_per_pack: float
    tokens_after_first_document: float
    """The fraction of tokens that follow another document in their pack."""
    pairs_isolated: int
    pairs_crossing: int
    """The (query, key) pairs of one full-attention head with `data.isolate_documents` true, and with it false."""

    @classmethod
    def of(cls, request: CheckRequest) -> "DataStats | None":
        dataset, data = request.dataset, request.config.data
        if not dataset:
            return None
        if not data.isolate_documents:  # Pack again, because the dataset then has no document boundaries.
            preparer = DataPreparer(request.config, request.source, request.model)
            dataset = preparer.training(isolate_documents=True).dataset
        tokens = int(dataset.token_counts.sum())
        sample = [dataset[n].cu_seqlens for n in range(0, len(dataset), -(-len(dataset) // _MAX_SAMPLED_PACKS))]
        return cls(
            dataset.summary,
            len(dataset),
            tokens,
            int(dataset.target_counts.sum()),
            1 - tokens / (len(dataset) * data.seq_len),
            len(sample),
            float(np.mean([len(bounds) - 1 for bounds in sample])),
            1 - sum(int(bounds[1]) for bounds in sample) / sum(int(bounds[-1]) for bounds in sample),
            sum(int(Mask(bounds).work_before(bounds[-1:])[0]) for bounds in sample),
            sum(int(Mask(bounds[[0, -1]]).work_before(bounds[-1:])[0]) for bounds in sample),
        )


@dataclass(frozen=True)
class AttentionSplit:
    """The attention plan of all layers with the same heads and window. The heads are those of the first tp rank."""

    plan: str
    """The identifier that programs match on."""
    name: str
    """The name that the manual uses, such as "Ulysses", "ring", "all-gather KV" or "hybrid: ..."."""
    heads: int
    kv_heads: int
    window: int | None
    tiles: Tiles
    """The tiles that each rank of the sp group computes."""


@dataclass(frozen=True)
class SequenceSplit:
    """How the sp and tp ranks split the tokens and heads of rank 0's first micro-batch in a step."""

    cu_seqlens: list[int]
    ranks: tuple[int, ...]
    """The ranks of rank 0's sp group."""
    tokens: tuple[tuple[range, ...], ...]
    """The token ranges that each of `ranks` holds."""
    tp_ranks: tuple[int, ...]
    tp_tokens: tuple[tuple[range, ...], ...]
    """The token ranges that each of `tp_ranks` holds between layers. It is empty without tp sequence parallelism."""
    attention: list[AttentionSplit]

    @classmethod
    def of(cls, request: CheckRequest, step: int, dry_runs: Iterable[DryRun]) -> "SequenceSplit":
        shard = request.packs([0], step, 1)[0][0].shard(RankCoord(request.dims, 0))
        dims = shard.mesh.dims
        # Every pipeline stage is included, because its layers may have other heads or another window.
        first_ranks = (run for run in dry_runs if not any(map(run.mesh.index, ("dp", "sp", "tp"))))
        reported = (work for run in first_ranks for phase in run.phases if not phase.batch for work in phase.reported)
        plans = {(work.shape, work.mask.window): work.plan for work in reported if isinstance(work, AttentionWork)}
        attention = [
            AttentionSplit(*_plan_names(plan), shape.heads, shape.kv_heads, window, plan.tiles)
            for (shape, window), plan in plans.items()
        ]
        along_sp, along_tp = (dims.groups(group_spec)[0] for group_spec in (SP, TP))
        return cls(shard.cu_seqlens.tolist(), along_sp, shard.sp_ranges, along_tp, shard.tp_ranges, attention)


def _plan_names(plan: Plan) -> tuple[str, str]:
    """Return the plan's released identifier in the JSON, and its name in the manual."""
    degree, groups = plan.ulysses_degree, len(plan.tiles) // plan.ulysses_degree
    if groups == 1:
        return ("Ulysses", "Ulysses") if degree > 1 else ("local", "local")
    if degree == 1:
        return (f"a ring of {groups}", "ring") if plan.ring else ("resident queries", "all-gather KV")
    if plan.ring:
        return f"a ring of {groups} pools of {degree}", f"hybrid: a ring of {groups} Ulysses groups of {degree} ranks"
    return f"pools of {degree}", f"hybrid: {groups} Ulysses groups of {degree} ranks"


@dataclass(frozen=True)
class Balance:
    """The estimates for one value of `parallel.balance`."""

    imbalance: float
    """The modelled compute time of the steps over that of a perfectly even share."""
    estimated_seconds: float
    """The mean time of a step, including its traffic and its pipeline bubble."""
    sp_degrees: list[int]

    @classmethod
    def by_setting(cls, request: CheckRequest) -> "dict[str, Balance]":
        layout, pack = Extrapolation(request, kinds_of(request.model)), request.largest_micro_batch()
        costs, found = layout.measure(pack), {}
        costs = layout.with_deferred(costs, pack) if request.schedule.splits_backward else costs
        for setting in ("auto", "none"):
            own = replace(request, config=resolve(request.config, parallel={"balance": setting}))
            own = request if own.config == request.config else own
            seconds = StepTime(replace(layout, request=own), costs, pack).seconds()
            found[setting] = cls(imbalance(own), seconds, own.sp_degrees)
        return found


@dataclass(frozen=True)
class Explanation:
    """Everything that `xsp plan` reports on one layout."""

    steps: RunLength
    data: DataStats | None
    split: SequenceSplit
    memory: StepMemory
    traffic: StepTraffic
    bubble: float
    work: Work
    balance: dict[str, Balance]
    """For each value of `parallel.balance`."""


@dataclass(frozen=True)
class ExplainedJob:
    """A job with its explanation and with the findings of its dry runs."""

    request: CheckRequest
    explanation: Explanation
    found: Findings
    peak: PeakMemory
    """The peak that decides whether the job fits. It exceeds the explanation's if a later step has a longer pack."""


def explain(request: CheckRequest, found: Findings) -> ExplainedJob | None:
    """Dry-run and explain the job, even if it is too large for its device. Return None if a rank raises an error."""
    found.warnings += warnings(request)
    step = first_step(request)
    dry_runs = dry_run_step(request, step, found)
    if not dry_runs or not found.peak:
        return None
    explanation = Explanation(
        RunLength.of(request),
        DataStats.of(request),
        SequenceSplit.of(request, step, dry_runs.values()),
        StepMemory.of(request, dry_runs),
        StepTraffic.of(request, step, dry_runs),
        bubble(request.schedule),
        busiest_work(request, step, dry_runs),
        Balance.by_setting(request),
    )
    return ExplainedJob(request, explanation, found, found.peak)
