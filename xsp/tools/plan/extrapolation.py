"""Fast estimates of a layout's memory and of its blocks' times, extrapolated from a dry run of a few layers."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from xsp.api.backend import Work
from xsp.api.ops import numpy_dtype
from xsp.comm.flight_recorder import CollectiveRecord
from xsp.comm.mesh import Channel
from xsp.layout.dims import ZERO_BUBBLE, ParallelDims
from xsp.layout.pack import Pack
from xsp.nn.model import Block, Model
from xsp.run.diagnostics import LOADING
from xsp.tools.check.request import CheckRequest
from xsp.tools.dryrun import DryRun, Phase
from xsp.tools.plan import time_model
from xsp.train.optim.zero import ZeroConfig
from xsp.train.pipeline.schedules import Kind
from xsp.train.pipeline.simulator import batches_until_peak, in_flight
from xsp.train.teacher import TEACHER_SCOPE

Kinds = Mapping[Block, Block]
"""Maps each block of a model to its kind: the first block with the same type, parameter shapes and attention shapes."""


def kinds_of(model: Model) -> Kinds:
    """Group the blocks of `model` into kinds that have equal costs."""
    firsts: dict[Hashable, Block] = {}
    return {
        block: firsts.setdefault((_signature(block), block in model.frozen_prefix), block) for block in model.blocks
    }


def _signature(block: Block) -> Hashable:
    shapes = (layer.attention_shape() for layer in block.layers())
    return type(block), tuple((p.shape, p.requires_grad) for p in block.parameters), tuple(shapes)


class _StateBytes(NamedTuple):
    """The bytes that the optimizer holds for a block on one rank."""

    persistent: int
    """The weights, the float32 master weights and Adam's moments."""
    reduced_grad: int
    """The rank's shard of the reduced gradient."""
    accumulated_grad: int
    """The gradient during gradient accumulation."""
    in_flight_grad: int
    """A gradient during its reduce-scatter. For a stage's first block, it lives through the next forward pass."""
    final_grad: int
    """What stays on the device of `reduced_grad` until the update."""


class BlockCost(NamedTuple):
    """The memory and time that one block needs for one micro-batch."""

    saved: int
    """The bytes of activations that are saved for the backward pass."""
    transient: int = 0
    """The block's peak bytes, beyond what the optimizer and the earlier blocks hold."""
    compute_seconds: float = 0.0
    seconds: float = 0.0
    """The compute time plus the communication time that does not overlap with it."""
    weight_seconds: float = 0.0
    """The time of the collectives for weights and gradients, which overlap with compute."""
    step_seconds: float = 0.0
    """The time of the collectives that run once per step, not once per micro-batch."""
    forward_seconds: float = 0.0
    deferred_seconds: float = 0.0
    """The parts of `seconds` in the forward pass, and in the weight gradients that zero-bubble defers."""
    deferred: int = 0
    """The bytes that those weight gradients keep after the backward pass."""


class ModelCosts(NamedTuple):
    """The measurements from which a model's memory and step time are extrapolated."""

    blocks: Mapping[Block, BlockCost]
    """The cost of each kind of block."""
    transient: int = 0
    """The peak bytes of temporary tensors while the model is loaded and in the optimizer step."""
    update: float = 0.0
    """The seconds of the optimizer step per byte of reduced gradient."""
    last_transient: int = 0
    """The peak bytes of the last layer, whose backward pass overlaps with the reduction of the LM head's gradient."""
    teacher: BlockCost = BlockCost(0)
    """The cost of a whole teacher. `saved` is the size of its weights."""


@dataclass(frozen=True)
class Extrapolation:
    """Estimates one layout. It models the first rank of each pipeline stage, which has the largest shards."""

    request: CheckRequest
    kinds: Kinds

    def measure(self, pack: Pack) -> ModelCosts:
        """Dry-run `pack` on a model with two blocks of each kind, and return the costs.

        One block would not do: the first also creates what all layers share, and prefetches the weights of the next.
        """
        truncated, dry_run = self._truncated, self._dry_run(self._stage_dims, pack)
        phases = {phase.place: phase for phase in dry_run.phases}
        start = phases["the step's start"]
        # Blocks before the first trainable block have no backward pass.
        no_backward = start._replace(collectives=[], work=Work())

        def transient(phase: Phase) -> int:
            return sum(phase.memory.values()) - start.memory["weights"] - start.memory["optimizer"]

        costs: dict[Block, BlockCost] = {}
        transients: dict[Block, int] = {}
        before, grad_bytes = start.saved, [state.final_grad for state in self._states_of(truncated.blocks)]
        for number, block in enumerate(truncated.blocks):
            forward, backward = phases[f"{block.name} (forward)"], phases.get(f"{block.name} (backward)", no_backward)
            kind = self.kinds[block]
            entries = phases[f"{kind.name} (forward)"].collectives + backward.collectives
            compute_seconds = self._compute_seconds(forward, backward)
            transients[block] = max(transient(forward), transient(backward) - sum(grad_bytes[number + 1 :])) - before
            seconds = self._seconds(compute_seconds, entries)
            share = self._compute_seconds(forward) / (self._compute_seconds(forward) + self._compute_seconds(backward))
            costs[kind] = BlockCost(
                forward.saved - before, transients[kind], compute_seconds, *seconds, seconds[0] * share
            )
            before = forward.saved
        norm, update = phases["the gradient's norm"], phases["the update"]
        peak = max(map(transient, (phases[LOADING], norm, update))) - sum(grad_bytes)
        update_seconds = self._compute_seconds(norm, update)
        update_seconds += self._comm_seconds(update.collectives)
        teaching = [phase for phase in dry_run.phases if phase.place.startswith(TEACHER_SCOPE)]
        compute_seconds = sum(map(self._compute_seconds, teaching))
        seconds = self._seconds(compute_seconds, [entry for phase in teaching for entry in phase.collectives])
        teacher = BlockCost(dry_run.teacher_bytes, max(map(transient, teaching), default=0), compute_seconds, *seconds)
        return ModelCosts(
            costs,
            peak,
            update_seconds / max(sum(state.reduced_grad for state in self._states_of(truncated.blocks)), 1),
            transients[truncated.blocks[-2]],
            teacher,
        )

    def with_deferred(self, costs: ModelCosts, pack: Pack) -> ModelCosts:
        """Add what the weight gradients cost in a zero-bubble schedule, from another dry run."""
        dry_run = self._dry_run(replace(self._stage_dims, pp_schedule=ZERO_BUBBLE), pack)
        phases, blocks = {phase.place: phase for phase in dry_run.phases}, dict(costs.blocks)
        for block, following in reversed(list(pairwise(self._truncated.blocks))):
            if weights := phases.get(f"{block.name} (weight gradients)"):
                after, before = (phases[f"{each.name} (backward)"].saved for each in (block, following))
                cost = blocks[self.kinds[block]]
                seconds = min(self._compute_seconds(weights), cost.seconds - cost.forward_seconds)
                blocks[self.kinds[block]] = cost._replace(
                    deferred_seconds=seconds, deferred=max(after - before + cost.saved, 0)
                )
        return costs._replace(blocks=blocks)

    def memory(self, costs: ModelCosts | None = None) -> list[int]:
        """Return each stage's peak bytes. Without `costs`, only weights, gradients and optimizer state count."""
        model, peaks = self.request.model, []
        own = {block: costs.blocks[self.kinds[block]] if costs else BlockCost(0) for block in model.blocks}
        if costs and len(self._chunks[-1]) > 1:
            last = own[model.blocks[-2]]
            own[model.blocks[-2]] = last._replace(transient=max(last.transient, costs.last_transient))
        for stage, blocks in enumerate(self._stages):
            states = self._states_of(blocks)
            peak = sum(state.final_grad for state in states) + (costs.transient if costs else 0)
            peak = max([peak, *self._backward_peaks(stage, own, dict(zip(blocks, states, strict=True)))])
            if costs:
                peak = max(peak, costs.teacher.transient) + costs.teacher.saved // len(self._stages)
            peaks.append(peak + sum(state.persistent for state in states))
        return peaks

    def _backward_peaks(
        self, stage: int, costs: Mapping[Block, BlockCost], states: Mapping[Block, _StateBytes]
    ) -> Iterator[int]:
        """Yield the bytes of activations and gradients in each block of each of a stage's backward passes."""
        schedule, chunks = self.request.schedule, self._chunks
        saved = [sum(costs[block].saved for block in chunk) for chunk in chunks]
        deferred = [sum(costs[block].deferred for block in chunk) * schedule.splits_backward for chunk in chunks]
        grads: dict[int, int] = {}
        for work, waiting in in_flight(schedule._replace(batches=batches_until_peak(schedule)), stage):
            if work.kind is not Kind.BACKWARD or not (blocks := chunks[work.chunk]):
                continue
            # In the first backward pass, gradients appear as activations are freed. In later ones, they all exist.
            is_later = work.chunk in grads
            grads[work.chunk] = sum(states[block].accumulated_grad for block in blocks)
            live = sum(grads.values()) + deferred[work.chunk]
            for kind, sizes in ((Kind.BACKWARD, saved), (Kind.WEIGHTS, deferred)):
                live += sum(sizes[chunk] * count for chunk, count in waiting[kind].items())
            for block in blocks:
                live -= 0 if is_later else states[block].accumulated_grad
                live -= costs[block].deferred * schedule.splits_backward
                yield (
                    live
                    + costs[block].transient
                    + states[blocks[0]].in_flight_grad * (is_later and block is blocks[-1])
                )
                live += costs[block].saved

    def update_seconds(self, costs: ModelCosts) -> float:
        """Return the time of all that happens once per step, on the slowest stage."""
        return max(
            sum(costs.blocks[self.kinds[block]].step_seconds for block in blocks)
            + costs.update * sum(state.reduced_grad for state in self._states_of(blocks))
            for blocks in self._stages
        )

    def _seconds(self, compute_seconds: float, entries: Sequence[CollectiveRecord]) -> tuple[float, float, float]:
        """Return a block's `seconds`, `weight_seconds` and `step_seconds`."""
        zero = self.request.config.parallel.zero
        weights = [entry for entry in entries if entry.channel == Channel.WEIGHTS.value]
        per_step_collectives = ("all_reduce",) if zero == 3 else ("all_reduce", "all_gather")
        per_step = self._comm_seconds(
            [entry for entry in weights if zero < 2 or entry.collective in per_step_collectives]
        )
        overlapped = self._comm_seconds(weights)
        return compute_seconds + self._comm_seconds(entries) - overlapped, overlapped - per_step, per_step

    def _compute_seconds(self, *phases: Phase) -> float:
        return time_model.compute_seconds(time_model.slowest_rank_work(*phases), self.request.target.hardware)

    def _dry_run(self, dims: ParallelDims, pack: Pack) -> DryRun:
        request = self.request
        return DryRun.of(request.target.meta_backend(), dims, 0).run(
            self._truncated, request.config, request.dtype, [pack]
        )

    @cached_property
    def _truncated(self) -> Model:
        model = self.request.model
        samples = (
            [block for block in model.blocks if self.kinds[block] is kind][:2]
            for kind in dict.fromkeys(self.kinds.values())
        )
        return replace(model, layers=[block for own in samples for block in own][1:-1])

    def _comm_seconds(self, entries: Sequence[CollectiveRecord]) -> float:
        return sum(time_model.collective_seconds(entry, 0, self.request.target.hardware) for entry in entries)

    @cached_property
    def _stage_dims(self) -> ParallelDims:
        """The parallel degrees of one pipeline stage."""
        return self.request.dims.single_stage

    @cached_property
    def _chunks(self) -> list[list[Block]]:
        return self.request.model.chunks(self.request.dims)

    @cached_property
    def _stages(self) -> list[Sequence[Block]]:
        dims = self.request.dims
        return [self.request.model.stage(dims, stage) for stage in range(dims.pp)]

    def _states_of(self, blocks: Sequence[Block]) -> list[_StateBytes]:
        """Return the state of each block of a stage. A tied embedding and LM head count once."""
        states = [self._states[self.kinds[block]] for block in blocks]
        if len(blocks) > 1:
            states[-1] = self._state(blocks[-1], {parameter.name for parameter in blocks[0].parameters})
        return states

    @cached_property
    def _states(self) -> dict[Block, _StateBytes]:
        return {kind: self._state(kind, set()) for kind in set(self.kinds.values())}

    def _state(self, block: Block, without: set[str]) -> _StateBytes:
        request, dims, batches = self.request, self._stage_dims, self.request.micro_batches
        sharding, itemsize = ZeroConfig.of(request.config.parallel, dims), numpy_dtype(request.dtype).itemsize
        offloads = request.config.optim.offload and request.target.memory
        has_replicas = (sharding.group or dims.dp * dims.sp if sharding.zero else 1) < dims.dp * dims.sp
        weights = unsharded = shard = 0
        for piece in (parameter.shard(dims, 0) for parameter in block.parameters if parameter.name not in without):
            own = piece.size // len(dims.groups(sharding.shard_and_replica_groups(piece.grad_group, dims)[0])[0])
            weights += itemsize * (own if sharding.zero == 3 else piece.size)
            if piece.parameter.requires_grad:
                unsharded += piece.size
                shard += own
        # A gradient that is neither accumulated nor reduced stays in the compute dtype.
        reduced_grad = shard * (itemsize if batches == 1 and dims.dp * dims.sp == 1 else 4)
        final_grad = 0 if offloads and not has_replicas else reduced_grad
        accumulated_grad = final_grad if batches == 1 else reduced_grad if sharding.zero >= 2 else 4 * unsharded
        return _StateBytes(
            weights + 12 * shard * (not offloads),
            reduced_grad,
            accumulated_grad,
            4 * unsharded * (sharding.zero >= 2),
            final_grad,
        )
