"""The LM head's logits, computed for one tile of tokens at a time, so that the full logits never exist.

Each tp rank computes the logits of its own range of the vocabulary. Axes: T tokens, V vocabulary, C features.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import Mesh, MeshShard
from xsp.layout.dims import TP
from xsp.layout.segments import blocks_of
from xsp.layout.shard import IGNORE, Ints
from xsp.nn.flat_weights import Matrix

TileLoss = Callable[[Tensor, Ints], tuple[Tensor, Tensor]]
"""Maps a tile's logits and its rows to this rank's part of each row's loss, and the gradient of the logits."""


class TiledLogits:
    """The sum of each of the `inputs` times its matrix. The rows of the `matrices` cover `vocab_range`."""

    def __init__(
        self, inputs: Tensors, matrices: Sequence[Matrix], vocab_range: range, shard: MeshShard, where: str
    ) -> None:
        for hidden, matrix in zip(inputs, matrices, strict=True):
            check_projection(hidden, matrix.values(), shard, where, vocabulary=len(vocab_range))
        self.inputs, self.matrices, self.vocab_range, self.shard = inputs, matrices, vocab_range, shard

    def cross_entropy(self, logits_TV: Tensor, rows: Ints) -> tuple[Tensor, Tensor]:
        """The `TileLoss` of the targets' cross-entropy. Its gradient may overwrite the logits."""
        return vocab_parallel_cross_entropy(logits_TV, self.shard.targets[rows], self.vocab_range, self.shard.mesh)

    def summed(
        self, loss: TileLoss, scale: float = 1.0, weights_T: NDArray[np.float32] | None = None, tile: int | None = None
    ) -> Tensor:
        """Return this rank's part of the weighted sum of `loss` over the rows that have a target.

        Each tile's gradients are computed in the forward pass, while its logits exist. A `direct` matrix's gradient is
        written into its buffer immediately, so `scale` must equal the gradient that backward will pass for the result.
        """
        ops, count = self.shard.mesh.ops, len(self.inputs)
        sweep = _Sweep(self, tile)

        def forward(*tensors: Tensor) -> tuple[Tensors, Tensors]:
            weights = None if weights_T is None else ops.from_numpy(weights_T)
            total, grads = sweep.with_gradients(tensors[:count], tensors[count:], loss, weights, scale)
            return [total], grads

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            # Under tp these are the gradients of the group's total loss, in which every rank's part counts equally.
            return [ops.scale(x, grads[0]) if needed else None for x, needed in zip(saved, sweep.needed, strict=True)]

        return ops.custom_vjp(forward, backward, *self.inputs, *sweep.leaves)[0]

    def partial_log_probs(self) -> Tensor:
        """Return the log-probability of each target in `vocab_range`, and 0 for other tokens.

        All ranks of a tp group must receive the same gradient for the result. A token's weight in the loss is known
        only in backward, so backward recomputes the logits.
        """
        ops, count, sweep = self.shard.mesh.ops, len(self.inputs), _Sweep(self)

        def forward(*tensors: Tensor) -> tuple[Tensors, Tensors]:
            log_probs_T, weights = ops.zeros([len(self.shard)], "float32"), sweep.weights()
            for rows in sweep.tiles:
                index = ops.from_numpy(rows)
                losses_T = self.cross_entropy(
                    sweep.logits([ops.take(x, index) for x in tensors[:count]], weights), rows
                )[0]
                log_probs_T = ops.index_add(log_probs_T, index, -losses_T)
            return [log_probs_T], tensors

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            _, results = sweep.with_gradients(saved[:count], saved[count:], self.cross_entropy, -grads[0], 1.0)
            return [grad if needed else None for grad, needed in zip(results, sweep.needed, strict=True)]

        return ops.custom_vjp(forward, backward, *self.inputs, *sweep.leaves)[0]


class _Sweep:
    """One pass over the tiles of some logits. It keeps no activation, so an autograd node may refer to it."""

    def __init__(self, logits: TiledLogits, tile: int | None = None) -> None:
        ops = self._ops = logits.shard.mesh.ops
        self._matrices, self._dtype = logits.matrices, ops.dtype(logits.inputs[0])
        self.tiles = target_tiles(logits.inputs[0], len(logits.vocab_range), logits.shard, tile)
        self._trainable = [n for n, matrix in enumerate(logits.matrices) if matrix.inputs]
        self.leaves = [logits.matrices[n].inputs[0] for n in self._trainable]
        """The autograd input of each trainable matrix. For a direct matrix, that is the empty anchor."""
        self.needed = [*map(ops.needs_grad, logits.inputs), *[True] * len(self.leaves)]

    def weights(self) -> Tensors:
        return [self._ops.cast(matrix.values(), self._dtype) for matrix in self._matrices]

    def logits(self, xs: Tensors, weights: Tensors) -> Tensor:
        logits_TV = self._ops.linear(xs[0], weights[0])
        for x, weight in zip(xs[1:], weights[1:], strict=True):
            self._ops.matmul_into(logits_TV, x, weight, transpose_b=True, add=True)
        return logits_TV

    def with_gradients(
        self, hiddens: Tensors, leaves: Tensors, loss: TileLoss, weights_T: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensors]:
        """Return the weighted sum of `loss`, and its gradients for the `hiddens` and the `leaves`."""
        ops, weights, total = self._ops, self.weights(), self._ops.zeros([], "float32")
        dhiddens = [
            ops.zeros(x.shape if needed else [0], self._dtype) for x, needed in zip(hiddens, self.needed, strict=False)
        ]
        dweights = [ops.zeros(x.shape, "float32") for x in leaves]

        def weighted(x_TC: Tensor, index: Tensor) -> Tensor:
            """Weight the rows of an input or of its gradient, which is cheaper than weighting the logits."""
            if weights_T is None:
                return x_TC
            factors = ops.reshape(ops.take(weights_T, index), [x_TC.shape[0], *[1] * (len(x_TC.shape) - 1)])
            return ops.cast(ops.cast(x_TC, "float32") * factors, ops.dtype(x_TC))

        for rows in self.tiles:
            index = ops.from_numpy(rows)
            xs = [ops.take(hidden, index) for hidden in hiddens]
            losses_T, dlogits_TV = loss(self.logits(xs, weights), rows)
            total = total + ops.sum(weighted(losses_T, index), 0)
            for n in compress(range(len(hiddens)), self.needed):
                dhiddens[n] = ops.index_add(dhiddens[n], index, weighted(ops.matmul(dlogits_TV, weights[n]), index))
            for place, n in enumerate(self._trainable):
                if self._matrices[n].direct:
                    self._matrices[n].linear_gradient(dlogits_TV, weighted(xs[n], index), scale)
                else:
                    dweights[place] = ops.accumulate_product(dweights[place], dlogits_TV, weighted(xs[n], index))
            del dlogits_TV  # Free this tile before the next one is allocated.
        return total, [*dhiddens, *map(ops.cast, dweights, map(ops.dtype, leaves))]


def vocab_parallel_cross_entropy(
    logits_TV: Tensor, targets: Ints, vocab_range: range, mesh: Mesh
) -> tuple[Tensor, Tensor]:
    """Return the per-token losses and the gradient of the logits, for a vocabulary that is sharded over tp.

    A token whose target is not in `vocab_range` has the loss 0 on this rank.
    """
    if mesh.dims.tp == 1:
        return mesh.kernels.softmax_loss(logits_TV, targets)
    return mesh.kernels.parallel_softmax_loss(logits_TV, targets - vocab_range.start, lambda x: combined_lse(x, mesh))


def combined_lse(lse_T: Tensor, mesh: Mesh) -> Tensor:
    """Return each row's log-sum-exp over the full vocabulary, from that of each tp rank's range."""
    ops, group = mesh.ops, mesh.group(TP)
    axes = mesh.axes("loss", tokens=lse_T.shape[0], ranks=group.size)
    all_RT = axes.reshape(group.all_gather(lse_T).wait(), "(ranks tokens) -> ranks tokens")
    top_T = ops.max(all_RT, 0)
    return top_T + ops.log(ops.sum(ops.exp(all_RT - top_T), 0))


def target_tiles(hidden_TC: Tensor, vocabulary: int, shard: MeshShard, size: int | None = None) -> list[Ints]:
    """Split the rows that have a target into tiles.

    By default a tile's logits are about as large as the weight. With smaller tiles, most of the time would go into
    accumulating the weight's gradient. An accelerator's fused loss needs little memory besides the logits, so its tiles
    are larger.
    """
    with_target, ops = np.flatnonzero(shard.targets != IGNORE), shard.mesh.ops
    one_row = ops.empty([1, vocabulary], ops.dtype(hidden_TC)), np.zeros(1, np.int64)
    fused = ops.launch_bound and shard.mesh.kernels.fuses("softmax_loss", *one_row)
    size = size or (4096 if fused else min(max(hidden_TC.shape[1], 128), 2048))
    return [with_target[tile.start : tile.stop] for tile in blocks_of(range(len(with_target)), size)]


def check_projection(hidden: Tensor, weight: Tensor, shard: MeshShard, where: str, **known: int) -> int:
    """Check the shapes of the hidden states and the weight, and return the weight's number of rows."""
    width = shard.mesh.axes(f"{where}: hidden", tokens=len(shard)).check(hidden, "tokens width")["width"]
    return shard.mesh.axes(f"{where}: weight", width=width, **known).check(weight, "vocabulary width")["vocabulary"]
