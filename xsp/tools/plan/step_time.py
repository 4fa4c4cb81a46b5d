"""The estimated time of a job's steps, from its blocks' costs, its documents and its pipeline schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from xsp.api.ops import numpy_dtype
from xsp.layout.pack import Pack
from xsp.tools.check.request import CheckRequest
from xsp.tools.plan.extrapolation import BlockCost, Extrapolation, ModelCosts
from xsp.train.balance.costs import CostModel
from xsp.train.pipeline.schedules import Kind, Pass, Schedule
from xsp.train.pipeline.simulator import duration, simulate


def imbalance(request: CheckRequest) -> float:
    """Return the modelled compute time of the job's steps over that of a perfectly even share."""
    steps = request.dealt_steps
    return sum(sum(work.round_times(rounds, traffic=False)) for work, rounds in steps) / sum(
        work.even_share() for work, _ in steps
    )


@dataclass(frozen=True)
class StepTime:
    """Estimates a layout's step time. `costs` were measured on the micro-batch `pack`."""

    layout: Extrapolation
    costs: ModelCosts
    pack: Pack

    def seconds(self) -> float:
        """Return the mean over the job's sampled steps."""
        request, whole = self.layout.request, self._whole_model
        loads = [replace(work, costs=self._calibrated).round_times(rounds) for work, rounds in request.dealt_steps]
        passes = cache(self._passes)
        steps = [passes(tuple(seconds / whole for seconds in own)) for own in loads]
        return sum(steps) / len(steps) + self.layout.update_seconds(self.costs)

    def _passes(self, loads: Sequence[float]) -> float:
        """Simulate the passes of a step whose micro-batches take `loads` times as long as `pack`."""
        dims, teacher = self.layout.request.dims, self.costs.teacher
        schedule = Schedule.of(dims, len(loads))

        def seconds(work: Pass) -> float:
            cost, load = self._chunks[work.chunk], loads[work.batch]
            deferred = cost.deferred_seconds * schedule.splits_backward
            parts = {Kind.FORWARD: cost.forward_seconds, Kind.WEIGHTS: deferred}
            part = parts.get(work.kind, cost.seconds - cost.forward_seconds - deferred)
            return max(load * cost.seconds, cost.weight_seconds) * part / cost.seconds if cost.seconds else 0.0

        teaching = sum(max(load * teacher.seconds, teacher.weight_seconds) for load in loads) / dims.pp
        return duration(simulate(schedule, seconds, self._transfer_seconds)) + teaching

    @cached_property
    def _chunks(self) -> list[BlockCost]:
        request, kinds = self.layout.request, self.layout.kinds
        return [
            BlockCost(*map(sum, zip(BlockCost(0), *(self.costs.blocks[kinds[block]] for block in chunk), strict=True)))
            for chunk in request.model.chunks(request.dims)
        ]

    @cached_property
    def _whole_model(self) -> float:
        return sum(cost.seconds for cost in self._chunks)

    @cached_property
    def _calibrated(self) -> CostModel:
        """The balancer's cost model, with all else that the dry run has counted as a cost for each token."""
        request, tokens = self.layout.request, len(self.pack)
        model, sp = request.balancer.costs, request.dims.sp
        rest = self._whole_model - model.in_group(model.pack_seconds(self.pack), tokens, sp)
        per_token = max(rest * sp / tokens, -model.per_token)
        return replace(
            model, traffic={n: own._replace(per_token=own.per_token + per_token) for n, own in model.traffic.items()}
        )

    @cached_property
    def _transfer_seconds(self) -> float:
        request, dims, hardware = self.layout.request, self.layout.request.dims, self.layout.request.target.hardware
        rows = len(self.pack) / dims.sp / (dims.tp if dims.tp_sequence_parallel else 1)
        bandwidth = hardware.inter_node_bw if dims.world > hardware.devices_per_node else hardware.p2p_bw
        return rows * request.model.width * numpy_dtype(request.dtype).itemsize / bandwidth
