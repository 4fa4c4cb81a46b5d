"""The runner that executes a pipeline schedule on this rank's stage. Without pp, the stage is the complete model."""

from collections.abc import Callable, Sequence
from functools import partial

from xsp.api.ops import Tensor
from xsp.comm.mesh import Channel, MeshShard
from xsp.train.loop import MicrobatchRun
from xsp.train.optim.optimizer import DistributedOptimizer
from xsp.train.pipeline.schedules import NEXT, PREV, Backward, Forward, SendRecv, schedule_1f1b


def run_stage(
    shards: Sequence[MeshShard],
    start: Callable[[MeshShard], MicrobatchRun],
    optimizer: DistributedOptimizer,
    loss_scale: float | None,
    width: int,
) -> None:
    """Run a step's micro-batches.

    The gradient of `loss_scale * loss` accumulates in the optimizer. If `loss_scale` is None, only the forward pass
    runs. Every stage has each micro-batch's tokens and targets, so the stages send only activations and their
    gradients, of shape [tokens, width].
    """
    mesh, ops = shards[0].mesh, shards[0].mesh.ops
    stage = mesh.index("pp")
    seed, last = ops.zeros([], "float32") + (loss_scale or 0.0), stage == mesh.dims.pp - 1
    runs: dict[int, MicrobatchRun] = {}
    received: dict[int, Tensor] = {}
    to_send: dict[int, Tensor] = {}
    for action in schedule_1f1b(mesh.dims.pp, stage, len(shards), backward=loss_scale is not None):
        mesh.recorder.batch = (
            (action.send if action.send is not None else action.receive or 0)
            if isinstance(action, SendRecv)
            else action.batch
        )
        match action:
            case Forward(batch):
                runs[batch] = start(shards[batch])
                to_send[NEXT] = runs[batch].forward(received.pop(PREV, None), no_grad=loss_scale is None)
            case Backward(batch):
                collect = partial(optimizer.accumulate_grads, last=batch == len(shards) - 1)
                to_send[PREV] = runs.pop(batch).backward(seed if last else received.pop(NEXT), collect)
            case SendRecv(side, send, receive):
                mesh.recorder.enter_scope(f"the send/recv between stages {stage} and {stage + side}")
                x = ops.zeros([0, width], optimizer.dtype) if send is None else to_send.pop(side)
                x = _send_recv(x, side, 0 if receive is None else len(shards[receive]), shards[0])
                if receive is not None:
                    received[side] = x


def _send_recv(x: Tensor, side: int, rows: int, shard: MeshShard) -> Tensor:
    """Send `x` to a neighbouring stage and receive `rows` rows from it in one call, so the two cannot deadlock."""
    mesh = shard.mesh
    group = mesh.group(mesh.dims.pp_neighbors(min(mesh.index("pp"), mesh.index("pp") + side)), Channel.PIPELINE)
    return group.send_recv(x, [0, x.shape[0]][::side], [0, rows][::side]).wait()
