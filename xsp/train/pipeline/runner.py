"""The runner that executes a pipeline schedule on this rank's stage. Without pp, the stage is the complete model."""

from collections.abc import Callable, Sequence
from functools import partial

from xsp.api.ops import Tensor
from xsp.api.transport import Pending
from xsp.comm.mesh import Channel, MeshShard
from xsp.nn.model import Block
from xsp.train.loop import MicrobatchRun
from xsp.train.optim.optimizer import DistributedOptimizer
from xsp.train.pipeline.schedules import Kind, Pass, Schedule
from xsp.train.pipeline.simulator import SendRecv, actions


def run_stage(
    shards: Sequence[MeshShard],
    chunks: Sequence[Sequence[Block]],
    start: Callable[..., MicrobatchRun],
    optimizer: DistributedOptimizer,
    loss_scale: float | None,
    width: int,
) -> None:
    """Run a step's micro-batches through this rank's virtual stages. `chunks` has the blocks of every virtual stage.

    The gradient of `loss_scale * loss` accumulates in the optimizer. If `loss_scale` is None, only the forward pass
    runs. Every stage has each micro-batch's tokens and targets, so the stages send only activations and their
    gradients, of shape [tokens, width].
    """
    mesh, ops = shards[0].mesh, shards[0].mesh.ops
    schedule = Schedule.of(mesh.dims, len(shards), forward_only=loss_scale is None)
    seed, links = ops.zeros([], "float32") + (loss_scale or 0.0), _Links(shards, width, optimizer.dtype)
    runs: dict[tuple[int, int], MicrobatchRun] = {}
    for action in actions(schedule)[mesh.index("pp")]:
        if isinstance(action, SendRecv):
            links.start(action)
            continue
        kind, batch, chunk = action
        mesh.recorder.batch, collect = batch, partial(optimizer.accumulate_grads, last=batch == len(shards) - 1)
        if kind is Kind.FORWARD:
            runs[batch, chunk] = start(chunks[chunk], optimizer, shards[batch], ends_model=chunk == schedule.last_chunk)
            links.result = runs[batch, chunk].forward(links.input_of(action), no_grad=schedule.forward_only)
        elif kind is Kind.BACKWARD:
            grad = seed if chunk == schedule.last_chunk else links.input_of(action)
            links.result = runs[batch, chunk].backward(grad, collect)
            del grad
        else:
            runs.pop((batch, chunk)).backward_weights(collect)
    links.finish()


class _Links:
    """A stage's transfers in flight. A received tensor is waited for only when its pass starts."""

    def __init__(self, shards: Sequence[MeshShard], width: int, dtype: str) -> None:
        self._shards, self._mesh, self._width, self._dtype = shards, shards[0].mesh, width, dtype
        self.result: Tensor = None
        """The result of the last pass, until it is sent."""
        self._inputs: dict[Pass, Pending[Tensor]] = {}
        self._sends: dict[int, Pending[Tensor]] = {}

    def start(self, transfer: SendRecv) -> None:
        mesh, (peer, send, receive) = self._mesh, transfer
        stage, work = mesh.index("pp"), send or receive
        assert work
        mesh.recorder.batch = work.batch
        mesh.recorder.enter_scope(f"the send/recv between stages {stage} and {peer}")
        x, self.result = (self.result, None) if send else (mesh.ops.zeros([0, self._width], self._dtype), self.result)
        rows, order = len(self._shards[receive.batch]) if receive else 0, 1 if stage < peer else -1
        group = mesh.group(mesh.dims.pp_link(stage, peer), Channel.PIPELINE)
        pending = group.send_recv(x, [0, x.shape[0]][::order], [0, rows][::order])
        # The previous send has had a whole pass to finish. Without this wait, its buffers could pile up.
        if send and peer in self._sends:
            self._sends.pop(peer).wait()
        if receive:
            self._inputs[receive] = pending
        else:
            self._sends[peer] = pending

    def input_of(self, work: Pass) -> Tensor | None:
        return self._inputs.pop(work).wait() if work in self._inputs else None

    def finish(self) -> None:
        while self._sends:
            self._sends.popitem()[1].wait()
