"""The public cross-entropy and log-probability functions, which fuse the LM head's projection with the softmax."""

from numbers import Integral

from xsp.api.ops import Tensor
from xsp.comm.collectives import gather_over_tp, sum_over_tp
from xsp.comm.mesh import MeshShard, require_shard
from xsp.comm.replicated import sum_documents
from xsp.errors import InputError
from xsp.layout.shard import even_split
from xsp.nn.flat_weights import Matrix
from xsp.nn.logits import TiledLogits, check_projection


def cross_entropy(hidden: Tensor, head_weight: Tensor, shard: MeshShard, *, total_targets: int | None = None) -> Tensor:
    """Return this rank's contribution to the mean cross-entropy, as a float32 scalar.

    That is the sum over this rank's targets, divided by `total_targets`. `hidden` is [tokens, width] and `head_weight`
    is [vocabulary, width]. `total_targets` defaults to the number of targets in the pack. With dp or gradient
    accumulation, pass the number in the step. Then sum the losses and gradients over ranks; do not average.
    """
    logits = _logits(hidden, head_weight, shard, "cross_entropy")
    scale = 1 / divisor(shard, total_targets, "cross_entropy")
    return logits.summed(logits.cross_entropy) * scale


def log_probs(hidden: Tensor, head_weight: Tensor, shard: MeshShard) -> Tensor:
    """Return the float32 log-probability of the target of each of this rank's tokens, or 0 if it has no target.

    `hidden` is [tokens, width] and `head_weight` is [vocabulary, width].
    """
    return sum_over_tp(_logits(hidden, head_weight, shard, "log_probs").partial_log_probs(), shard)


def document_log_probs(hidden: Tensor, head_weight: Tensor, shard: MeshShard) -> Tensor:
    """Return the sum of `log_probs` over each document of the pack. Every rank of the sp group must call it.

    All ranks get the same values, and must compute the same loss from them. Gradients are then summed over ranks, as
    for any other loss.
    """
    return sum_documents(_logits(hidden, head_weight, shard, "document_log_probs").partial_log_probs(), shard)


def divisor(shard: MeshShard, total_targets: int | None, where: str) -> int:
    """Check a user's `total_targets`, which may be a tensor, and return the number to divide a summed loss by."""
    total: object = shard.pack_targets if total_targets is None else total_targets
    if shard.mesh.ops.is_tensor(total):
        total = shard.mesh.ops.to_numpy(total)[()]
    if not isinstance(total, Integral) or total < shard.pack_targets:
        raise InputError(
            f"{where}: total_targets is {total!r}, but must be an integer and at least the "
            f"{shard.pack_targets} targets of this pack."
        )
    return max(int(total), 1)


def check_vocabulary(shard: MeshShard, field: str, vocabulary: int, where: str) -> None:
    """Reject token ids outside the vocabulary. The complete pack is checked, so all of its ranks fail together."""
    if (largest := shard.pack_fields[field].max(initial=0)) >= vocabulary:
        raise InputError(f"{where}: the token id {largest} is outside the vocabulary of {vocabulary}.")


def _logits(hidden: Tensor, head_weight: Tensor, shard: MeshShard, where: str) -> TiledLogits:
    """Check a user's arguments, and return the logits of the tp group's tokens in this rank's rows of the weight."""
    require_shard(shard, where)
    mesh = shard.mesh
    if not (mesh.ops.is_tensor(hidden) and mesh.ops.is_tensor(head_weight)):
        raise InputError(f"{where}: the inputs must be tensors of the backend {mesh.backend.name} (see XSP_BACKEND).")
    vocabulary = check_projection(hidden, head_weight, shard, where)
    check_vocabulary(shard, "targets", vocabulary, where)
    (vocab_range,) = even_split(vocabulary, mesh.dims.tp)[mesh.index("tp")]
    rows = head_weight if len(vocab_range) == vocabulary else mesh.ops.narrow(head_weight, 0, vocab_range)
    return TiledLogits(
        [gather_over_tp(hidden, shard)], [Matrix(mesh.ops, [rows])], vocab_range, shard.tp_gathered, where
    )
