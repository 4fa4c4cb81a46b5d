"""The gated MLP, which can run in tiles of tokens to save activation memory."""

from collections.abc import Callable, Sequence
from functools import partial

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import MeshShard
from xsp.layout.segments import blocks_of
from xsp.layout.shard_dim import ShardDim
from xsp.nn.activation import SWIGLU, GatedActivation
from xsp.nn.flat_weights import leaves_of
from xsp.nn.init import NormalInit
from xsp.nn.linear import ColumnParallelLinear, RowParallelLinear, project
from xsp.nn.model import BlockContext
from xsp.nn.parameter import Layer, Parameter, Weights
from xsp.nn.projection import Activation


class GatedMLP(Layer):
    """The MLP `down(activation(gate(x), up(x)))`, whose inner features are sharded over tp.

    If the checkpoint stores gate and up as one projection with the gate first, `fused` is that projection's name.
    `down` is the name of the output projection.
    """

    def __init__(
        self,
        name: str,
        width: int,
        inner: int,
        initial: NormalInit,
        *,
        bias: bool = False,
        fused: str | None = None,
        down: str = "down_proj",
        activation: GatedActivation = SWIGLU,
    ) -> None:
        self.activation, half = activation, ShardDim(inner, "MLP features")
        parts = {fused: [half, half]} if fused else {"gate_proj": [half], "up_proj": [half]}
        self.up = [
            ColumnParallelLinear(f"{name}.{suffix}", width, dims, initial, bias=bias) for suffix, dims in parts.items()
        ]
        self.down = RowParallelLinear(f"{name}.{down}", half, width, initial, bias=bias)

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> Tensor:
        if memo.mlp_tile:
            return tiled(self._forward, self.parameters, weights, x_TC, shard, memo.mlp_tile)
        return self._forward(weights, x_TC, shard)

    def _forward(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensor:
        return self.down.reduce(weights, self.partial_sum(weights, x_TC, shard), shard)

    def partial_sum(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensor:
        """Return this rank's partial sum of the output, before the reduction over tp and without the output bias."""
        kernels = shard.mesh.kernels

        def backward(dy_TC: Tensor, inputs: Tensors, recompute: bool) -> tuple[Tensors, Tensor | None]:
            grad_TC, y_TC = self.activation.backward(kernels, dy_TC, inputs[0], recompute)
            return [grad_TC], y_TC

        gate_up = project([self.up], weights, x_TC, shard)
        return self.down.partial_with_recomputed_input(
            weights, Activation(partial(self.activation.forward, kernels), backward), gate_up, shard
        )


SwiGLU = GatedMLP
"""The released name of `GatedMLP`."""


def tiled(
    layer: Callable[[Weights, Tensor, MeshShard], Tensor],
    parameters: Sequence[Parameter],
    weights: Weights,
    x_TC: Tensor,
    shard: MeshShard,
    tokens: int,
) -> Tensor:
    """Return `layer(weights, x, shard)`, computed in tiles of `tokens` tokens.

    Only `x` is saved, and backward recomputes each tile. The ranks of a tp group compute each tile together, so they
    all run the same number of tiles.
    """
    ops, (leaves, weights_of) = shard.mesh.ops, leaves_of(weights, parameters)
    sizes = shard.tp_sizes or [len(shard)]
    tiles = blocks_of(range(max(sizes)), -(-tokens // len(sizes))) or [range(0)]

    def tile_function(tile: range) -> Callable[..., Tensors]:
        part = shard.cached(("tile", tile), lambda: shard.part(tile))
        return lambda x, *tensors: [layer(weights_of(*tensors), x, part)]

    def rows(x: Tensor, tile: range) -> Tensor:
        return ops.narrow(x, 0, range(len(shard))[tile.start : tile.stop])

    def forward(x: Tensor, *tensors: Tensor) -> tuple[Tensors, Tensors]:
        return [ops.concat([tile_function(tile)(rows(x, tile), *tensors)[0] for tile in tiles])], [x, *tensors]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        (x, *tensors), dxs = saved, []
        totals = [ops.zeros(weight.shape, "float32") for weight in tensors]
        for tile in tiles:
            dx, *parts = ops.vjp(tile_function(tile), [rows(x, tile), *tensors])[1]([rows(grads[0], tile)])
            dxs.append(dx)
            totals = [ops.accumulate(total, part) for total, part in zip(totals, parts, strict=True)]
        return [ops.concat(dxs), *map(ops.cast, totals, map(ops.dtype, tensors))]

    return ops.custom_vjp(forward, backward, x_TC, *leaves)[0]
