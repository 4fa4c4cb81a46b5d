"""The output projection and cross-entropy in one, a tile of tokens at a time."""

from functools import reduce
from numbers import Integral
from operator import add

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import MeshShard
from xsp.errors import InputError
from xsp.nn.logits import check_projection, own_projection, softmax_loss, target_tiles


def cross_entropy(hidden: Tensor, head_weight: Tensor, shard: MeshShard, *, total_targets: int | None = None) -> Tensor:
    """This rank's share of the loss: its targets' summed cross-entropy over `total_targets`, as a float32 scalar.

    `hidden` is [tokens, width] and `head_weight` is [vocabulary, width]. `total_targets` is by default the pack's
    count; with dp or accumulation, pass the step's. Losses and gradients are then summed over ranks, never averaged.
    """
    joined, weight, own = own_projection(hidden, head_weight, shard, "cross_entropy")
    share = 1 / divisor(shard, total_targets, "cross_entropy")
    return summed_cross_entropy([joined], [weight], own, shard.joined, "cross_entropy") * share


def divisor(shard: MeshShard, total_targets: int | None, where: str) -> int:
    """What a summed loss is divided by, given a user's count, which may be a tensor."""
    total: object = shard.pack_targets if total_targets is None else total_targets
    if shard.mesh.ops.is_tensor(total):
        total = shard.mesh.ops.to_numpy(total)[()]
    if not isinstance(total, Integral) or total < shard.pack_targets:
        raise InputError(
            f"{where}: total_targets is {total!r}, but must be a whole number, and at least the "
            f"{shard.pack_targets} targets of this pack."
        )
    return max(int(total), 1)


def summed_cross_entropy(inputs: Tensors, matrices: Tensors, own: range, shard: MeshShard, where: str) -> Tensor:
    """The sum over the shard's targets that lie in `own`, the part of the vocabulary that the `matrices` cover.

    The logits are the sum of each input times its matrix. A tile's gradients are taken while its logits are at hand.
    """
    ops, dtype, count = shard.mesh.ops, shard.mesh.ops.dtype(inputs[0]), len(inputs)
    for hidden, matrix in zip(inputs, matrices, strict=True):
        check_projection(hidden, matrix, shard, where, vocabulary=len(own))
    wanted, targets = [ops.needs_grad(x) for x in (*inputs, *matrices)], shard.targets

    def forward(*tensors: Tensor) -> tuple[Tensors, Tensors]:
        hiddens, weights = tensors[:count], [ops.cast(matrix, dtype) for matrix in tensors[count:]]
        loss, kinds = ops.zeros([], "float32"), [dtype] * count + ["float32"] * count
        grads = [ops.zeros(x.shape if on else [0], kind) for x, on, kind in zip(tensors, wanted, kinds, strict=True)]
        for rows in target_tiles(shard, hiddens[0].shape[1]):
            index = ops.from_numpy(rows)
            xs = [ops.take(hidden, index) for hidden in hiddens]
            losses, dlogits = softmax_loss(reduce(add, map(ops.linear, xs, weights)), targets[rows], own, shard.mesh)
            loss = loss + ops.sum(losses, 0)
            for n, (x, weight) in enumerate(zip(xs, weights, strict=True)):
                if wanted[n]:
                    grads[n] = ops.index_add(grads[n], index, ops.matmul(dlogits, weight))
                if wanted[count + n]:
                    grads[count + n] = ops.accumulate_product(grads[count + n], dlogits, x)
            del dlogits  # or two tiles would be held while the next is made
        return [loss], [ops.cast(grad, ops.dtype(x)) for grad, x in zip(grads, tensors, strict=True)]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        # Under tp these are the gradients of the whole group's sum, whose terms all have the same weight.
        return [ops.scale(grad, grads[0]) if needed else None for grad, needed in zip(saved, wanted, strict=True)]

    return ops.custom_vjp(forward, backward, *inputs, *matrices)[0]
