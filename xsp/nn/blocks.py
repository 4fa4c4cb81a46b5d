"""The blocks of a decoder-only model: the embedding, the decoder layer and the LM head."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from xsp.api.ops import Tensor, Tensors, numpy_dtype
from xsp.comm.collectives import gather_over_tp, sum_over_tp
from xsp.comm.mesh import MeshShard
from xsp.layout.shard_dim import ShardDim
from xsp.nn.flat_weights import Matrix
from xsp.nn.head_outputs import HeadOutputs
from xsp.nn.linear import ColumnParallelLinear
from xsp.nn.logits import TiledLogits
from xsp.nn.loss import check_vocabulary
from xsp.nn.model import Block, BlockContext
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Parameter, Weights


class Sublayer(Protocol):
    """The attention or the MLP of a `DecoderLayer`. It returns a tensor with the shape of `x_TC`."""

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> Tensor: ...


class Embedding(Block):
    """The token embedding times `scale`. Its rows are sharded over tp, and the `padding` row gets no gradient."""

    def __init__(self, table: Parameter, padding: int | None = None, scale: float = 1.0) -> None:
        self.name, self.padding, self.scale = table.name.removesuffix(".weight"), padding, scale
        self.table = replace(table, tp_dim=_vocabulary(table))

    def __call__(self, weights: Weights, x: None, shard: MeshShard, memo: BlockContext) -> tuple[Tensor, None]:
        check_vocabulary(shard, "input_ids", self.table.shape[0], self.name)
        table = Matrix.of(shard.mesh.ops, weights, [self.table])
        x_TC = sum_over_tp(self._local_lookup(table, shard.tp_gathered), shard)
        if self.scale == 1:
            return x_TC, None
        # Gemma was trained with the scale rounded to the compute dtype.
        return x_TC * float(numpy_dtype(shard.mesh.ops.dtype(x_TC)).type(self.scale)), None

    def _local_lookup(self, table: Matrix, shard: MeshShard) -> Tensor:
        """Look up the tokens in this rank's rows of the table. Tokens that another tp rank holds get zeros."""
        ops, width = shard.mesh.ops, self.table.shape[1]
        vocab_range, ids = self.table.shard(shard.mesh.dims, shard.mesh.rank).slices[0], shard.input_ids
        is_local = (vocab_range.start <= ids) & (ids < vocab_range.stop)

        def look_up() -> Tensor:
            rows = ops.take(table.values(), ops.from_numpy(ids[is_local] - vocab_range.start))
            if is_local.all():
                return rows
            blank = ops.zeros([len(ids), width], ops.dtype(rows))
            return ops.index_add(blank, ops.from_numpy(np.flatnonzero(is_local)), rows)

        def backward(_: Tensors, grads: Tensors) -> Tensors:
            # Sum the many gradient rows of a frequent token in float32, so that the sum is rounded only once.
            with_grad = np.flatnonzero(is_local & (ids != self.padding))
            tokens, slots = np.unique(ids[with_grad] - vocab_range.start, return_inverse=True)
            rows = ops.cast(ops.take(grads[0], ops.from_numpy(with_grad)), "float32")
            sums = ops.index_add(ops.zeros([len(tokens), width], "float32"), ops.from_numpy(slots), rows)
            sums = ops.cast(sums, ops.dtype(grads[0]))

            def write(target: Tensor, add: bool, _: range) -> None:
                if not add:
                    ops.clear(target)
                total = ops.index_add(target, ops.from_numpy(tokens), ops.cast(sums, ops.dtype(target)))
                if total is not target:
                    ops.copy_into(target, total)

            return table.gradients(write)

        return ops.custom_vjp(lambda _: ([look_up()], []), backward, *table.inputs)[0] if table.inputs else look_up()


class NormPlaces(NamedTuple):
    """The name of the RMSNorm at each place of a decoder layer, or None. The default is Llama's pre-norm.

    A norm after a sublayer applies to its output, before the residual addition.
    """

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


PRE_NORM = NormPlaces()


class DecoderLayer(Block):
    """A transformer layer: attention and an MLP, each with a residual connection, and with RMSNorms at `norms`."""

    def __init__(
        self,
        name: str,
        width: int,
        eps: float,
        attention: Sublayer,
        mlp: Sublayer,
        *,
        centred: bool = False,
        norms: NormPlaces = PRE_NORM,
    ) -> None:
        def norm(label: str | None) -> RMSNorm | None:
            return RMSNorm(f"{name}.{label}", width, eps, centred=centred) if label else None

        self.name = name
        self.sublayers = [
            (norm(norms.before_attention), attention, norm(norms.after_attention)),
            (norm(norms.before_mlp), mlp, norm(norms.after_mlp)),
        ]

    def __call__(
        self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext
    ) -> tuple[Tensor, Tensor | None]:
        branch_TC = None
        for before, sublayer, after in self.sublayers:
            if before:
                input_TC, x_TC = before.add_and_norm(weights, x_TC, branch_TC, shard)
            else:
                input_TC = x_TC = x_TC if branch_TC is None else x_TC + branch_TC
            del branch_TC  # Free the previous sublayer's output before the next one runs.
            branch_TC = sublayer(weights, input_TC, shard, memo)
            if after:
                branch_TC = after(weights, branch_TC, shard)
        return x_TC + branch_TC, memo.pop_aux_loss()


class LMHead(Block):
    """The final norm, the output projection and the loss.

    The projection has the shape of the embedding `table`, and its logits are multiplied by `scale`.
    """

    def __init__(self, norm: RMSNorm, name: str, table: Parameter, *, tied: bool, scale: float = 1.0) -> None:
        self.name, self.norm, self.scale = name, norm, scale
        self.projection = ColumnParallelLinear(name, table.shape[1], [_vocabulary(table)], table.initial)
        if tied:
            self.projection.matrices = [replace(table, tp_dim=_vocabulary(table))]

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> tuple[Tensor, None]:
        ops, (matrix,), adapter = shard.mesh.ops, self.projection.matrices, self.projection.adapter
        check_vocabulary(shard, "targets", matrix.shape[0], self.name)
        hidden_TC = self.norm(weights, x_TC, shard)
        hidden_TC = hidden_TC if self.scale == 1 else hidden_TC * self.scale
        if adapter:
            low_TR = ops.linear(
                adapter.apply_dropout(hidden_TC, shard), weights[adapter.lora_a.name]
            ) * adapter.multiplier(shard)
            gathered = gather_over_tp(ops.concat([hidden_TC, low_TR], 1), shard)
            inputs = ops.split(gathered, [hidden_TC.shape[1], low_TR.shape[1]], 1)
        else:
            inputs = [gather_over_tp(hidden_TC, shard)]
        matrices = [Matrix.of(ops, weights, [factor]) for factor in (matrix, *(adapter.lora_b if adapter else ()))]
        vocab_range = matrix.shard(shard.mesh.dims, shard.mesh.rank).slices[0]
        logits = TiledLogits(inputs, matrices, vocab_range, shard.tp_gathered, self.name)
        if memo.loss_function is None:
            return logits.summed(logits.cross_entropy, memo.loss_scale), None
        return memo.loss_function(HeadOutputs(shard, memo.loss_scale, logits, vocabulary=matrix.shape[0])), None


def _vocabulary(table: Parameter) -> ShardDim:
    return ShardDim(table.shape[0], "tokens of vocabulary")
