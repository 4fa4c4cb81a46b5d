"""The frozen teacher of distillation, which is split over the same mesh as the student."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from xsp.api.ops import Tensor
from xsp.api.transport import Pending
from xsp.comm.mesh import Mesh, MeshShard
from xsp.errors import InputError
from xsp.families import build_model
from xsp.hub.source import ModelSource, locate
from xsp.hub.weights.initial import InitialWeights
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.layout.dims import ParallelDims
from xsp.nn.blocks import LMHead
from xsp.nn.experts import experts_of
from xsp.nn.head_outputs import HeadOutputs
from xsp.nn.model import Model
from xsp.nn.parameter import Role
from xsp.objectives.distill import TEACHER, TeacherLogits
from xsp.train.loop import ActivationPolicy, MicrobatchRun
from xsp.train.optim.optimizer import DistributedOptimizer
from xsp.train.optim.zero import ZeroConfig
from xsp.train.pipeline.runner import run_stage

TEACHER_SCOPE = "teacher's "
"""The start of the names of the teacher's phases."""


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """Say that an InputError of the block is about the teacher, since its message speaks of the model."""
    try:
        yield
    except InputError as error:
        raise InputError(f"objective.teacher: {str(error).removeprefix('model.path: ')}") from None


def open_teacher(path: str, vocabulary: int, dims: ParallelDims) -> tuple[ModelSource, Model]:
    """Return the teacher's files and its frozen model, resized to the student's `vocabulary` and checked for `dims`."""
    with about_the_teacher():
        source = locate(path)
        model = build_model(source.settings({} if source.vocabulary == vocabulary else {"vocab_size": vocabulary}))
        if not isinstance(model.head, LMHead) or model.vocabulary != vocabulary:
            raise InputError(f"it needs xsp's LM head with the student's vocabulary of {vocabulary:,}.")
        model.check(replace(dims, pp_layers=None, ep=dims.ep if experts_of(model) else 1))
    frozen = {Role.BUFFER: Role.FROZEN_BUFFER}
    return source, model.map_parameters(lambda p: replace(p, requires_grad=False, role=frozen.get(p.role, p.role)))


class Teacher:
    """This rank's part of the teacher. It has the student's pipeline, with its own division of the layers."""

    def __init__(self, path: str, vocabulary: int, mesh: Mesh, dtype: str, zero_config: ZeroConfig) -> None:
        source, self._model = open_teacher(path, vocabulary, mesh.dims)
        self.mesh = mesh.including(zero_config.groups(self._model, dims := replace(mesh.dims, pp_layers=None)))
        with about_the_teacher():
            stored = PretrainedWeights(source.fetch_weights(), self._model) if mesh.ops.holds_values else None
        read, self._chunks = InitialWeights(self._model, stored, None, 0).read, self._model.chunks(dims)
        self.weights = DistributedOptimizer(self._model, replace(self.mesh, dims=dims), dtype, read, zero_config)

    def run(self, shards: Sequence[MeshShard], policy: ActivationPolicy) -> None:
        """Run the teacher up to its LM head, and leave its `TeacherLogits` in each shard of the last stage."""

        def keep(head: HeadOutputs) -> Tensor:
            hidden_TC = head.logits.inputs[0]
            # A step may have many micro-batches, so their hidden states wait in host memory.
            reload = (
                self.mesh.backend.device.offload(hidden_TC) if len(shards) > 1 else partial(Pending.ready, hidden_TC)
            )
            head.shard.shared_cache[TEACHER] = self._logits(lambda: reload().wait())
            return head.ops.zeros([], "float32")

        start = partial(MicrobatchRun, policy=policy, loss_function=keep, label=TEACHER_SCOPE)
        run_stage(shards, self._chunks, start, self.weights, None, self._model.width)

    @contextmanager
    def _logits(self, hidden: Callable[[], Tensor]) -> Iterator[TeacherLogits]:
        ops, head, hidden_TC = self.mesh.ops, self._model.head, hidden()
        assert isinstance(head, LMHead)
        with self.weights.unshard(head) as weights:
            weight_VC = weights[head.projection.matrices[0].name]
            yield lambda rows: ops.linear(ops.take(hidden_TC, ops.from_numpy(rows)), weight_VC)
