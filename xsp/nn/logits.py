"""What the loss and the log-probabilities share: logits are made for a tile of targets, and never for all."""

import numpy as np

from xsp.api.ops import Tensor
from xsp.comm.collectives import gather_over_tp
from xsp.comm.mesh import Mesh, MeshShard, require_shard
from xsp.errors import InputError
from xsp.layout.grid import TENSOR
from xsp.layout.segments import blocks_of
from xsp.layout.shard import IGNORE, Ints, even_split


def target_tiles(hidden_TC: Tensor, vocabulary: int, shard: MeshShard) -> list[Ints]:
    """The rows that have a target.

    A tile's logits are about as large as the weight: smaller tiles would spend their time adding to its gradient.
    An accelerator's fused loss keeps little beside the logits, so its tiles are larger.
    """
    scored, ops = np.flatnonzero(shard.targets != IGNORE), shard.mesh.ops
    one_row = ops.empty([1, vocabulary], ops.dtype(hidden_TC)), np.zeros(1, np.int64)
    fused = ops.launch_bound and shard.mesh.kernels.fuses("softmax_loss", *one_row)
    size = 4096 if fused else min(max(hidden_TC.shape[1], 128), 2048)
    return [scored[tile.start : tile.stop] for tile in blocks_of(range(len(scored)), size)]


def own_projection(hidden: Tensor, head_weight: Tensor, shard: MeshShard, where: str) -> tuple[Tensor, Tensor, range]:
    """From a user's arguments, the rows of `shard.joined`, this rank's rows of the weight, and their token ids."""
    require_shard(shard, where)
    mesh = shard.mesh
    if not (mesh.ops.is_tensor(hidden) and mesh.ops.is_tensor(head_weight)):
        raise InputError(f"{where}: the inputs must be tensors of {mesh.backend.name}, which XSP_BACKEND chose.")
    vocabulary = check_projection(hidden, head_weight, shard, where)
    check_vocabulary(shard, "targets", vocabulary, where)
    (own,) = even_split(vocabulary, mesh.grid.tp)[mesh.index("tp")]
    rows = head_weight if len(own) == vocabulary else mesh.ops.narrow(head_weight, 0, own)
    return gather_over_tp(hidden, shard), rows, own


def softmax_loss(logits_TV: Tensor, targets: Ints, own: range, mesh: Mesh) -> tuple[Tensor, Tensor]:
    """The kernel of that name for a vocabulary that tp divides. The ranks all-gather one number a row.

    A row whose target is not in `own` has the loss 0.
    """
    ops, group = mesh.ops, mesh.group(TENSOR)
    if group.size == 1:
        return mesh.kernels.softmax_loss(logits_TV, targets)

    def combine(lse_T: Tensor) -> Tensor:
        axes = mesh.axes("loss", tokens=len(targets), ranks=group.size)
        all_RT = axes.reshape(group.all_gather(lse_T).wait(), "(ranks tokens) -> ranks tokens")
        top_T = ops.max(all_RT, 0)
        return top_T + ops.log(ops.sum(ops.exp(all_RT - top_T), 0))

    return mesh.kernels.parallel_softmax_loss(logits_TV, targets - own.start, combine)


def check_projection(hidden: Tensor, weight: Tensor, shard: MeshShard, where: str, **known: int) -> int:
    """Gives the weight's rows."""
    width = shard.mesh.axes(f"{where}: hidden", tokens=len(shard)).check(hidden, "tokens width")["width"]
    return shard.mesh.axes(f"{where}: weight", width=width, **known).check(weight, "vocabulary width")["vocabulary"]


def check_vocabulary(shard: MeshShard, field: str, vocabulary: int, where: str) -> None:
    """The whole pack is checked, so that all of its ranks refuse together."""
    if (largest := shard.whole[field].max(initial=0)) >= vocabulary:
        raise InputError(f"{where}: the token id {largest} is outside the vocabulary of {vocabulary}.")
