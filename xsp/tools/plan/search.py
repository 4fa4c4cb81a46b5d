"""The automatic search for a parallel layout: ranks the layouts that fit in memory by their estimated step time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np

from xsp.layout.dims import ParallelDims
from xsp.layout.pack import Pack
from xsp.tools.check.request import CheckRequest
from xsp.tools.plan.extrapolation import BlockCost, Extrapolation, Kinds, ModelCosts, kinds_of
from xsp.tools.plan.layouts import (
    CHUNKS,
    Overrides,
    as_arguments,
    memory_budget,
    overrides_for,
    schedule_overrides,
    schedules_for,
    valid_dims,
    with_overrides,
)
from xsp.tools.plan.max_length import MaxLength, max_length
from xsp.tools.plan.step_time import StepTime
from xsp.train.pipeline.simulator import batches_until_peak

_SHOWN = 5
_MAX_DRY_RUNS = 60
_SAMPLED_STEPS = 8
_MEMORY_SETTINGS: list[tuple[str, int, bool, tuple[str, ...]]] = [
    *product(("none", "keep_attention", "full"), (1, 2, 3), [False], [()]),
    *product(["full"], [3], [True], [(), ("train",), ("optim",), ("train", "optim")]),
]
"""`train.recompute`, `parallel.zero`, whether the MLP is chunked, and the sections that offload. Fastest first."""


@dataclass(frozen=True)
class RankedLayout:
    """A layout that fits, with its estimates."""

    settings: str
    """The command-line arguments that select the layout."""
    mesh: dict[str, int]
    estimated_seconds: float
    """The estimated time per step."""
    estimated_memory: int
    dry_run_memory: int | None = None
    """The peak in a dry run of the complete model. Only the best layout has it."""


@dataclass(frozen=True)
class Ranking:
    """The result of the search. Its fields become the keys of `search` in the JSON."""

    layouts: list[RankedLayout]
    """The best layouts, fastest first."""
    meshes: int
    """The number of valid combinations of parallel degrees."""
    untried: int
    """The number of combinations that might be among the best, but that the search skipped to save time."""
    longest: MaxLength | None


def search(request: CheckRequest) -> tuple[Ranking, CheckRequest | None]:
    """Return the ranking, and the job with the best layout applied, which is None if no layout fits.

    Every layout keeps the job's global batch, so the choice does not change the result of training.
    """
    estimator = _LayoutEstimator(request, kinds_of(request.model), request.largest_micro_batch())
    all_dims = sorted(valid_dims(request), key=lambda dims: (estimator.ideal_time(dims), -dims.dp, dims.tp, -dims.ep))
    found: list[_Candidate] = []
    untried = 0
    for dims in all_dims:
        lower_bound = estimator.ideal_time(dims) * estimator.unit_seconds
        if len(found) >= _SHOWN and lower_bound > found[_SHOWN - 1].layout.estimated_seconds:
            break
        if estimator.dry_runs >= _MAX_DRY_RUNS:
            untried += 1
        elif candidate := estimator.fastest_fitting(dims):
            found = sorted([*found, candidate], key=lambda other: other.layout.estimated_seconds)
    confirmed = _confirmed(found, estimator.pack)
    layouts = [candidate.layout for candidate in confirmed]
    winner = replace(confirmed[0].request, sampled_steps=request.sampled_steps) if confirmed else None
    return Ranking(layouts, len(all_dims), untried, max_length(request, estimator.kinds)), winner


def _confirmed(found: list["_Candidate"], batch: Pack) -> list["_Candidate"]:
    """Return the best candidates, starting with the first that also fits in a dry run of the complete model."""
    for index, best in enumerate(found):
        if (peak := best.dry_run_peak(batch)) <= memory_budget(best.request):
            rest = found[index + 1 : index + _SHOWN]
            return [replace(best, layout=replace(best.layout, dry_run_memory=peak)), *rest]
    return []


@dataclass(frozen=True)
class _Candidate:
    """A layout that fits according to the extrapolation, and the job that uses it."""

    layout: RankedLayout
    request: CheckRequest
    peak_stage: int

    def dry_run_peak(self, batch: Pack) -> int:
        request, dims = self.request, self.request.dims
        rank = next(rank for rank in range(dims.world) if dims.index("pp", rank) == self.peak_stage)
        packs = [batch] * batches_until_peak(request.schedule)
        return request.dry_run(rank).run(request.model, request.config, request.dtype, packs).peak.total


@dataclass
class _LayoutEstimator:
    """Estimates layouts, and uses earlier dry runs to rule out layouts without running them."""

    request: CheckRequest
    kinds: Kinds
    pack: Pack
    dry_runs: int = 0
    unit_seconds: float = 0.0
    """The lowest estimate so far of the seconds that a single device would need for one micro-batch."""
    _activations: dict[tuple[int, int, int, str], ModelCosts] = field(default_factory=dict)

    def ideal_time(self, dims: ParallelDims) -> float:
        """Return the step time without communication, in units of one micro-batch on one device.

        It includes the smallest pipeline bubble and idle dp ranks.
        """
        sampler = self.request.sampler
        batches = -(-sampler.global_batch // (dims.dp * sampler.micro_batch))
        return (batches + (dims.pp - 1) / max(CHUNKS)) / (dims.pp * dims.sp * dims.tp)

    def fastest_fitting(self, dims: ParallelDims) -> _Candidate | None:
        """Return the best layout for `dims` with the first entry of `_MEMORY_SETTINGS` that fits, or None."""
        batch = {"train.global_batch": self.request.sampler.global_batch}
        for recompute, zero, tiled, offloading in _MEMORY_SETTINGS:
            overrides = overrides_for(self.request, dims, zero, recompute, tiled=tiled) | batch
            overrides |= {f"{section}.offload": True for section in offloading}
            extrapolation = Extrapolation(with_overrides(self.request, overrides), self.kinds)
            key = dims.sp, dims.tp, dims.ep, recompute + " offloaded" * ("train" in offloading)
            known = self._activations.get(key) or self._activation_bound(dims, key[3])
            if max(extrapolation.memory(known)) > memory_budget(extrapolation.request):
                continue
            costs, self.dry_runs = extrapolation.measure(self.pack), self.dry_runs + 1
            self._learn(key, costs)
            if max(extrapolation.memory(costs)) <= memory_budget(extrapolation.request):
                costs = extrapolation.with_deferred(costs, self.pack) if dims.pp > 1 else costs
                return min(self._variants(dims, overrides, costs), key=lambda each: each.layout.estimated_seconds)
        return None

    def _variants(self, dims: ParallelDims, overrides: Overrides, costs: ModelCosts) -> Iterator[_Candidate]:
        """Yield a layout with each pipeline schedule and each value of `parallel.balance` with which it fits."""
        given = self.request
        rest = {key: x for key, x in overrides.items() if key not in schedule_overrides(given, "1f1b", 1)}
        other = {"parallel.balance": "none" if given.config.parallel.balance == "auto" else "auto"}
        for schedule, balance in product(schedules_for(given, dims.pp), [{}, other]):
            chosen = rest | schedule_overrides(given, *schedule) | balance
            request = replace(with_overrides(given, chosen), dataset=given.dataset, sampled_steps=_SAMPLED_STEPS)
            extrapolation = Extrapolation(request, self.kinds)
            if (peak := max(peaks := extrapolation.memory(costs))) <= memory_budget(request):
                seconds = StepTime(extrapolation, costs, self.pack).seconds()
                yield _Candidate(
                    RankedLayout(as_arguments(chosen), dims.degrees, seconds, peak), request, peaks.index(peak)
                )

    @cached_property
    def _mean_load(self) -> float:
        """The modelled compute of a mean micro-batch, relative to that of `pack`."""
        request = replace(self.request, sampled_steps=_SAMPLED_STEPS)
        mean = np.mean([sum(work.seconds) for work, _ in request.dealt_steps]) / request.sampler.global_batch
        return float(mean * request.sampler.micro_batch / request.balancer.costs.pack_seconds(self.pack))

    def _learn(self, key: tuple[int, int, int, str], costs: ModelCosts) -> None:
        """Remember the saved activations, which do not depend on dp, pp or ZeRO and so can rule out other layouts."""
        self._activations[key] = ModelCosts({kind: BlockCost(cost.saved) for kind, cost in costs.blocks.items()})
        work = (
            self._mean_load * key[0] * key[1] * sum(costs.blocks[kind].compute_seconds for kind in self.kinds.values())
        )
        self.unit_seconds = min(work, self.unit_seconds or work)

    def _activation_bound(self, dims: ParallelDims, recompute: str) -> ModelCosts | None:
        """Return a lower bound on the saved activations, by perfect scaling from a layout with smaller sp and tp."""
        known = [(sp, tp, costs) for (sp, tp, _, policy), costs in self._activations.items() if policy == recompute]
        for sp, tp, costs in reversed(known):
            if dims.sp % sp == 0 and dims.tp % tp == 0:
                finer = dims.sp * dims.tp // (sp * tp)
                return ModelCosts({kind: BlockCost(cost.saved // finer) for kind, cost in costs.blocks.items()})
        return None
