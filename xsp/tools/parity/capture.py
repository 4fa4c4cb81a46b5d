"""Train a job for a few steps, and sketch its activations, gradients and weight updates. Every rank takes part."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import Mesh, MeshShard
from xsp.hub.weights.initial import InitialWeights
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.layout.pack import Pack
from xsp.nn.model import Block, BlockContext
from xsp.nn.parameter import ParamShard, Weights
from xsp.run.job import Job
from xsp.run.reference import Reference
from xsp.tools.parity import probe_points
from xsp.tools.parity.inputs import chosen_steps
from xsp.tools.parity.probe_points import GRADIENT, OUTPUT, START, UPDATE, ProbePoint
from xsp.tools.parity.sketch import SIDE, Sketch, sketch
from xsp.tools.parity.weights import part_to_sketch, sketch_of
from xsp.train.balance.balancer import StepDocuments

_ROW = "parity_row"
"""The name of a per-token field that holds the token's index within its step, which is the same in every layout."""


def measure(job: Job, mesh: Mesh, dtype: str) -> dict[ProbePoint, NDArray[np.float32]]:
    """Return the sketch of every probe point, in execution order. All ranks get the same result."""
    return _Measurement(job, mesh, dtype).run()


class _ObservedBlock(Block):
    """Wraps a block, and passes its output and the gradient of that output to `observe`."""

    def __init__(
        self, block: Block, following: Block, observe: Callable[[ProbePoint, Tensor, MeshShard], None]
    ) -> None:
        self.name, self.block, self._observe = block.name, block, observe
        self._points = probe_points.output_of(block.name), probe_points.input_gradient_of(following.name)

    def __call__(
        self, weights: Weights, x: Tensor, shard: MeshShard, ctx: BlockContext
    ) -> tuple[Tensor, Tensor | None]:
        ops, (output, gradient) = shard.mesh.ops, self._points

        def forward(y: Tensor) -> tuple[Tensors, Tensors]:
            if output.name not in ctx:  # Activation checkpointing runs the forward pass twice.
                ctx[output.name] = True
                self._observe(output, y, shard)
            return [ops.copy(y)], []

        def backward(_: Tensors, grads: Tensors) -> Tensors:
            self._observe(gradient, grads[0], shard)
            return grads

        y, extra_loss = self.block(weights, x, shard, ctx)
        return ops.custom_vjp(forward, backward, y)[0], extra_loss


class _Measurement:
    """One recording. Each rank sketches its own shards, and `run` sums these partial sketches over all ranks."""

    def __init__(self, job: Job, mesh: Mesh, dtype: str) -> None:
        self._job, self._mesh, self._model = job, mesh, job.base_model.model
        self._order, self._steps = chosen_steps(job)
        self._tokens = int(job.dataset.token_counts[self._order.packs(self._steps[0])].sum())
        self._stages = self._model.stages(mesh.dims)
        self._partials: dict[ProbePoint, Sketch] = {}
        self._observing, self._width = False, 0
        blocks = self._model.blocks
        embedding, *layers = [
            _ObservedBlock(block, following, self._add_activation) for block, following in pairwise(blocks)
        ]
        self._trainer = job.trainer(mesh, dtype, replace(self._model, embedding=embedding, layers=layers))
        if self._trainer.objective.uses_reference:
            reference = Reference.of(job.dataset, self._order, job.model_digest)
            reference.compute(self._trainer, self._steps)
            self._job = replace(job, dataset=reference.attached)

    def run(self) -> dict[ProbePoint, NDArray[np.float32]]:
        self._add_frozen()
        self._mesh.barrier()
        self._add_weights(START, self._trainer.masters())
        for number, step in enumerate(self._steps, 1):
            self._step(number, step)
        self._add_weights(UPDATE, self._trainer.masters())
        starts = probe_points.of_weights(self._model, START)
        for name, point in probe_points.of_weights(self._model, UPDATE).items():
            if point in self._partials:
                self._partials[point] -= self._partials[starts[name]]
        width = int(self._mesh.gather_numbers([self._width]).max())
        shapes = probe_points.sketch_shapes(self._model, self._tokens, width)
        return {point: self._sum_over_ranks(point, shape) for point, shape in shapes.items()}

    def _step(self, number: int, step: int) -> None:
        self._observing = number == 1
        targets = int(self._job.dataset.target_counts[self._order.packs(step)].sum())
        result = self._trainer.forward_backward(self._micro_batches(step), targets)
        if self._observing:
            self._add_weights(GRADIENT, self._trainer.gradients())
        if self._mesh.rank == 0:
            self._add(probe_points.loss_at(number), np.array([[result.loss]]))
            self._add(probe_points.norm_at(number), np.array([[result.grad_norm]]))
        # Use the peak learning rate, because an update early in the warm-up would be lost to rounding.
        self._trainer.update(result, self._job.config.optim.lr)

    def _micro_batches(self, step: int) -> list[Pack]:
        """Return this rank's micro-batches for a step, with the `_ROW` field added."""
        dataset, numbers = self._job.dataset, self._order.packs(step)
        ends = dict(zip(numbers, dataset.token_counts[numbers].cumsum(), strict=True))

        def numbered(number: int) -> Pack:
            pack = dataset[number]
            return replace(pack, extras={**pack.extras, _ROW: np.arange(ends[number] - len(pack), ends[number])})

        packs = [[Pack.join(list(map(numbered, own))) for own in batch] for batch in self._order.rounds(step)]
        budget = int(dataset.token_counts.max()) * self._order.micro_batch
        return self._trainer.balancer.micro_batches(StepDocuments.of(packs, budget), self._mesh.rank)

    def _add_activation(self, point: ProbePoint, x: Tensor, shard: MeshShard) -> None:
        # Without sequence parallelism in the tp group, each tp rank has a replica of the output, which must count only
        # once, and a partial sum of its gradient.
        is_replica = point.kind == OUTPUT and not shard.tp_ranges and self._mesh.index("tp")
        if self._observing and len(shard) and not is_replica:
            self._width = min(math.prod(x.shape[1:]), SIDE)
            self._add(point, sketch(self._mesh.ops.to_numpy(x), (self._tokens, *x.shape[1:]), shard[_ROW]))

    def _add_weights(self, kind: str, parts: Iterable[tuple[ParamShard, Tensor]]) -> None:
        points, ops = probe_points.of_weights(self._model, kind), self._mesh.ops
        for param_shard, values in parts:
            if part := self._own_part(param_shard):
                first = part.slices[0].start - param_shard.slices[0].start
                own = ops.narrow(values, 0, range(first, first + part.shape[0]))
                self._add(points[param_shard.name], sketch_of(part, ops.to_numpy(own)))

    def _add_frozen(self) -> None:
        """Sketch the frozen weights from their source, because the trainer's copies depend on the compute dtype."""
        job, points = self._job, probe_points.of_weights(self._model, START)
        param_shards = self._model.param_shards(self._mesh.dims, self._mesh.rank).values()
        parts = [
            part
            for param_shard in param_shards
            if not param_shard.parameter.requires_grad and (part := self._own_part(param_shard))
        ]
        stored = PretrainedWeights(job.source, self._model) if parts and job.base_model.pretrained else None
        initial = InitialWeights(self._model, stored, job.adapter, job.config.train.seed)
        for part in parts:
            self._add(points[part.name], sketch_of(part, part.load(partial(initial.read, part.parameter))))

    def _own_part(self, param_shard: ParamShard) -> ParamShard | None:
        """Return the part of a shard that this rank sketches, or None. A tied weight belongs to its first stage."""
        part = part_to_sketch(param_shard, self._mesh.dims, self._mesh.rank)
        return part if part.size and self._stages[param_shard.name][0] == self._mesh.index("pp") else None

    def _add(self, point: ProbePoint, partial: Sketch) -> None:
        self._partials[point] = self._partials.get(point, 0.0) + partial

    def _sum_over_ranks(self, point: ProbePoint, shape: tuple[int, int]) -> NDArray[np.float32]:
        partials = self._mesh.gather_numbers(self._partials.get(point, np.zeros(shape)).ravel().tolist())
        with np.errstate(all="ignore"):
            return np.asarray(partials.sum(0), np.float32).reshape(shape)
