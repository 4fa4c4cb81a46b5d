"""Fast estimates of a layout's memory and step time, extrapolated from a dry run of a few layers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from xsp.api.backend import Work
from xsp.api.ops import numpy_dtype
from xsp.comm.flight_recorder import CollectiveRecord
from xsp.comm.mesh import Channel
from xsp.layout.dims import ParallelDims
from xsp.layout.pack import Pack
from xsp.nn.model import Block, Model
from xsp.run.diagnostics import LOADING
from xsp.tools.check.request import CheckRequest
from xsp.tools.dryrun import DryRun, Phase
from xsp.tools.plan import time_model
from xsp.train.optim.zero import ZeroConfig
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


class BlockCost(NamedTuple):
    """The memory and time that one block needs for one micro-batch."""

    saved: int
    """The bytes of activations that are saved for the backward pass."""
    transient: int = 0
    """The block's peak bytes, beyond what the optimizer and the earlier blocks hold."""
    compute_seconds: float = 0.0
    seconds: float = 0.0
    """The compute time plus the communication time that does not overlap with it."""
    step_seconds: float = 0.0
    """The time of the collectives that run once per step, not once per micro-batch."""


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
        request, blocks = self.request, self.request.model.blocks
        samples = {kind: [block for block in blocks if self.kinds[block] is kind][:2] for kind in self.kinds.values()}
        truncated = replace(request.model, layers=[block for own in samples.values() for block in own][1:-1])
        dry_run = DryRun.of(request.target.meta_backend(), self._stage_dims, 0)
        dry_run.run(truncated, request.config, request.dtype, [pack])
        phases, hardware = {phase.place: phase for phase in dry_run.phases}, request.target.hardware
        start = phases["the step's start"]
        # Blocks before the first trainable block have no backward pass.
        no_backward = start._replace(collectives=[], work=Work())

        def transient(phase: Phase) -> int:
            return sum(phase.memory.values()) - start.memory["weights"] - start.memory["optimizer"]

        costs: dict[Block, BlockCost] = {}
        transients: dict[Block, int] = {}
        before, grad_bytes = start.saved, [state.reduced_grad for state in self._states_of(truncated.blocks)]
        for number, block in enumerate(truncated.blocks):
            forward, backward = phases[f"{block.name} (forward)"], phases.get(f"{block.name} (backward)", no_backward)
            kind = self.kinds[block]
            entries = phases[f"{kind.name} (forward)"].collectives + backward.collectives
            compute_seconds = time_model.compute_seconds(time_model.slowest_rank_work(forward, backward), hardware)
            transients[block] = max(transient(forward), transient(backward) - sum(grad_bytes[number + 1 :])) - before
            costs[kind] = BlockCost(
                forward.saved - before, transients[kind], compute_seconds, *self._seconds(compute_seconds, entries)
            )
            before = forward.saved
        norm, update = phases["the gradient's norm"], phases["the update"]
        peak = max(map(transient, (phases[LOADING], norm, update))) - sum(grad_bytes)
        update_seconds = time_model.compute_seconds(time_model.slowest_rank_work(norm, update), hardware)
        update_seconds += self._comm_seconds(update.collectives)
        teaching = [phase for phase in dry_run.phases if phase.place.startswith(TEACHER_SCOPE)]
        compute_seconds = sum(
            time_model.compute_seconds(time_model.slowest_rank_work(phase), hardware) for phase in teaching
        )
        seconds = self._seconds(compute_seconds, [entry for phase in teaching for entry in phase.collectives])
        teacher = BlockCost(dry_run.teacher_bytes, max(map(transient, teaching), default=0), compute_seconds, *seconds)
        return ModelCosts(
            costs, peak, update_seconds / max(sum(grad_bytes), 1), transients[truncated.blocks[-2]], teacher
        )

    def memory(self, costs: ModelCosts | None = None) -> list[int]:
        """Return each stage's peak bytes. Without `costs`, only weights, gradients and optimizer state count."""
        batches, peaks = self.request.micro_batches, []
        for stage, blocks in enumerate(self._stages):
            states = self._states_of(blocks)
            own = [costs.blocks[self.kinds[block]] if costs else BlockCost(0) for block in blocks]
            if costs and stage == len(self._stages) - 1 and len(own) > 1:
                own[-2] = own[-2]._replace(transient=max(own[-2].transient, costs.last_transient))
            peak = sum(state.reduced_grad for state in states) + (costs.transient if costs else 0)
            in_flight, saved = min(len(self._stages) - stage, batches), sum(cost.saved for cost in own)
            # In the first backward pass, gradients appear as activations are freed. In later ones, they all exist.
            for later in (False, True)[: 1 + (batches > 1)]:
                live = (min(in_flight, batches - later) - 1) * saved + sum(state.accumulated_grad for state in states)
                for block, cost, state in zip(blocks, own, states, strict=True):
                    live -= 0 if later else state.accumulated_grad
                    peak = max(peak, live + cost.transient + states[0].in_flight_grad * (later and block is blocks[-1]))
                    live += cost.saved
            if costs:
                peak = max(peak, costs.teacher.transient) + costs.teacher.saved // len(self._stages)
            peaks.append(peak + sum(state.persistent for state in states))
        return peaks

    def seconds(self, costs: ModelCosts, tokens: int) -> float:
        """Return the step time for micro-batches of `tokens` tokens. The slowest stage limits the pipeline."""
        request, dims = self.request, self.request.dims
        rows = tokens / dims.sp / (dims.tp if dims.tp_sequence_parallel else 1)
        sent_bytes = rows * request.model.width * numpy_dtype(request.dtype).itemsize * (dims.pp > 1)
        hardware = request.target.hardware
        bandwidth = hardware.inter_node_bw if dims.world > hardware.devices_per_node else hardware.p2p_bw
        send_recv = 2 * sent_bytes / bandwidth
        per_batch, per_step = [], []
        for blocks in self._stages:
            own = [costs.blocks[self.kinds[block]] for block in blocks]
            per_batch.append(send_recv + sum(cost.seconds for cost in own) + costs.teacher.seconds / dims.pp)
            grad_bytes = sum(state.reduced_grad for state in self._states_of(blocks))
            per_step.append(sum(cost.step_seconds for cost in own) + costs.update * grad_bytes)
        return sum(per_batch) + (request.micro_batches - 1) * max(per_batch) + max(per_step)

    def _seconds(self, compute_seconds: float, entries: Sequence[CollectiveRecord]) -> tuple[float, float]:
        """Return a block's seconds per micro-batch and per step. Only weight and gradient traffic overlaps compute."""
        zero = self.request.config.parallel.zero
        weights = [entry for entry in entries if entry.channel == Channel.WEIGHTS.value]
        per_step_collectives = ("all_reduce",) if zero == 3 else ("all_reduce", "all_gather")
        per_step = self._comm_seconds(
            [entry for entry in weights if zero < 2 or entry.collective in per_step_collectives]
        )
        overlapped = self._comm_seconds(weights)
        return max(compute_seconds + self._comm_seconds(entries) - overlapped, overlapped - per_step), per_step

    def _comm_seconds(self, entries: Sequence[CollectiveRecord]) -> float:
        return sum(time_model.collective_seconds(entry, 0, self.request.target.hardware) for entry in entries)

    @cached_property
    def _stage_dims(self) -> ParallelDims:
        """The parallel degrees of one pipeline stage."""
        return replace(self.request.dims, pp=1, pp_layers=None)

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
        weights = unsharded = shard = 0
        for piece in (parameter.shard(dims, 0) for parameter in block.parameters if parameter.name not in without):
            own = piece.size // len(dims.groups(sharding.shard_and_replica_groups(piece.grad_group, dims)[0])[0])
            weights += itemsize * (own if sharding.zero == 3 else piece.size)
            if piece.parameter.requires_grad:
                unsharded += piece.size
                shard += own
        # A gradient that is neither accumulated nor reduced stays in the compute dtype.
        reduced_grad = shard * (itemsize if batches == 1 and dims.dp * dims.sp == 1 else 4)
        accumulated_grad = reduced_grad if sharding.zero >= 2 or batches == 1 else 4 * unsharded
        return _StateBytes(weights + 12 * shard, reduced_grad, accumulated_grad, 4 * unsharded * (sharding.zero >= 2))
