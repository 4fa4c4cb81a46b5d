"""The output projection and cross-entropy in one, a tile of tokens at a time."""

from collections.abc import Sequence
from itertools import compress
from numbers import Integral

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import MeshShard
from xsp.errors import InputError
from xsp.nn.flat import Matrix
from xsp.nn.logits import check_projection, own_projection, softmax_loss, target_tiles


def cross_entropy(hidden: Tensor, head_weight: Tensor, shard: MeshShard, *, total_targets: int | None = None) -> Tensor:
    """This rank's share of the loss: its targets' summed cross-entropy over `total_targets`, as a float32 scalar.

    `hidden` is [tokens, width] and `head_weight` is [vocabulary, width]. `total_targets` is by default the pack's
    count; with dp or accumulation, pass the step's. Losses and gradients are then summed over ranks, never averaged.
    """
    joined, weight, own = own_projection(hidden, head_weight, shard, "cross_entropy")
    share = 1 / divisor(shard, total_targets, "cross_entropy")
    return (
        summed_cross_entropy([joined], [Matrix(shard.mesh.ops, [weight])], own, shard.joined, "cross_entropy") * share
    )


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


def summed_cross_entropy(
    inputs: Tensors, matrices: Sequence[Matrix], own: range, shard: MeshShard, where: str, scale: float = 1.0
) -> Tensor:
    """The sum over the shard's targets that lie in `own`, the part of the vocabulary that the `matrices` cover.

    The logits are the sum of each input times its matrix. A tile's gradients are taken while its logits are at hand.
    Those of a `direct` matrix go into its buffer at once, so `scale` must be the gradient that backward will bring.
    """
    ops, dtype, count = shard.mesh.ops, shard.mesh.ops.dtype(inputs[0]), len(inputs)
    for hidden, matrix in zip(inputs, matrices, strict=True):
        check_projection(hidden, matrix.values(), shard, where, vocabulary=len(own))
    wanted, targets = list(map(ops.needs_grad, inputs)), shard.targets
    learning = [n for n, matrix in enumerate(matrices) if matrix.inputs]

    def forward(*tensors: Tensor) -> tuple[Tensors, Tensors]:
        hiddens, weights = tensors[:count], [ops.cast(matrix.values(), dtype) for matrix in matrices]
        loss = ops.zeros([], "float32")
        dhiddens = [ops.zeros(x.shape if on else [0], dtype) for x, on in zip(hiddens, wanted, strict=True)]
        # For a direct matrix the input is the empty anchor.
        dweights = [ops.zeros(x.shape, "float32") for x in tensors[count:]]
        for rows in target_tiles(hiddens[0], len(own), shard):
            index = ops.from_numpy(rows)
            xs = [ops.take(hidden, index) for hidden in hiddens]
            logits = ops.linear(xs[0], weights[0])
            for x, weight in zip(xs[1:], weights[1:], strict=True):
                ops.matmul_into(logits, x, weight, transpose_b=True, add=True)
            losses, logits = softmax_loss(logits, targets[rows], own, shard.mesh)  # From here on, their gradient.
            loss = loss + ops.sum(losses, 0)
            for n in compress(range(count), wanted):
                dhiddens[n] = ops.index_add(dhiddens[n], index, ops.matmul(logits, weights[n]))
            for place, n in enumerate(learning):
                if matrices[n].direct:
                    matrices[n].linear_gradient(logits, xs[n], scale)
                else:
                    dweights[place] = ops.accumulate_product(dweights[place], logits, xs[n])
            del logits  # or two tiles would be held while the next is made
        return [loss], [*dhiddens, *map(ops.cast, dweights, map(ops.dtype, tensors[count:]))]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        # Under tp these are the gradients of the whole group's sum, whose terms all have the same weight.
        needed = [*wanted, *[True] * len(learning)]
        return [ops.scale(grad, grads[0]) if on else None for grad, on in zip(saved, needed, strict=True)]

    return ops.custom_vjp(forward, backward, *inputs, *(matrices[n].inputs[0] for n in learning))[0]
