"""The log-probabilities of a pack's targets, a tile of tokens at a time."""

from xsp.api.ops import Tensor, Tensors
from xsp.comm.collectives import sum_over_tp
from xsp.comm.mesh import MeshShard
from xsp.comm.whole import sum_documents
from xsp.layout.shard import Ints
from xsp.nn.logits import own_projection, softmax_loss, target_tiles


def log_probs(hidden: Tensor, head_weight: Tensor, shard: MeshShard) -> Tensor:
    """For each of this rank's tokens, the float32 log-probability of its target, or 0 if it has none.

    `hidden` is [tokens, width] and `head_weight` is [vocabulary, width].
    """
    return sum_over_tp(_terms(*own_projection(hidden, head_weight, shard, "log_probs"), shard.joined), shard)


def document_log_probs(hidden: Tensor, head_weight: Tensor, shard: MeshShard) -> Tensor:
    """For each document of the pack, the sum of its `log_probs` over all ranks. The whole sp group must call it.

    All of them get the same values, and must take the same loss from them. Gradients are then summed as ever.
    """
    return sum_documents(_terms(*own_projection(hidden, head_weight, shard, "document_log_probs"), shard.joined), shard)


def _terms(hidden_TC: Tensor, weight_VC: Tensor, own: range, shard: MeshShard) -> Tensor:
    """0 for a token whose target is not in `own`. The ranks of a tp group must get the same gradient for the result.

    Each token's weight in the loss is known only in backward, so that makes the tiles again.
    """
    mesh, ops, targets = shard.mesh, shard.mesh.ops, shard.targets
    dtype, tiles = ops.dtype(hidden_TC), target_tiles(hidden_TC, len(own), shard)
    wants_hidden, wants_weight = ops.needs_grad(hidden_TC), ops.needs_grad(weight_VC)

    def scored(x_TC: Tensor, weight_VC: Tensor, rows: Ints) -> tuple[Tensor, Tensor]:
        return softmax_loss(ops.linear(x_TC, weight_VC), targets[rows], own, mesh)

    def forward(hidden_TC: Tensor, weight_VC: Tensor) -> tuple[Tensors, Tensors]:
        terms_T, cast_VC = ops.zeros([len(shard)], "float32"), ops.cast(weight_VC, dtype)
        for rows in tiles:
            index = ops.from_numpy(rows)
            terms_T = ops.index_add(terms_T, index, -scored(ops.take(hidden_TC, index), cast_VC, rows)[0])
        return [terms_T], [hidden_TC, weight_VC]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        hidden_TC, cast_VC = saved[0], ops.cast(saved[1], dtype)
        weights_T1 = mesh.axes("log_probs").reshape(-grads[0], "tokens -> tokens ()")
        dhidden = ops.zeros(hidden_TC.shape, dtype) if wants_hidden else None
        dweight = ops.zeros(cast_VC.shape, "float32") if wants_weight else None

        def weighed(x_TC: Tensor, index: Tensor) -> Tensor:
            return ops.cast(ops.cast(x_TC, "float32") * ops.take(weights_T1, index), dtype)

        for rows in tiles:
            index = ops.from_numpy(rows)
            x_TC = ops.take(hidden_TC, index)
            dlogits = scored(x_TC, cast_VC, rows)[1]
            if wants_hidden:
                dhidden = ops.index_add(dhidden, index, weighed(ops.matmul(dlogits, cast_VC), index))
            if wants_weight:
                dweight = ops.accumulate_product(dweight, dlogits, weighed(x_TC, index))
            del dlogits  # or two tiles would be held while the next is made
        return [dhidden, ops.cast(dweight, ops.dtype(saved[1])) if wants_weight else None]

    return ops.custom_vjp(forward, backward, hidden_TC, weight_VC)[0]
