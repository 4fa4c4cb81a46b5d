"""Running a layer that treats every token alone on a few tokens at a time."""

from collections.abc import Callable, Sequence

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import MeshShard
from xsp.layout.segments import blocks_of
from xsp.nn.flat import leaves_of
from xsp.nn.parameter import Parameter, Weights


def tiled(
    layer: Callable[[Weights, Tensor, MeshShard], Tensor],
    parameters: Sequence[Parameter],
    weights: Weights,
    x_TC: Tensor,
    shard: MeshShard,
    tokens: int,
) -> Tensor:
    """`layer(weights, x, shard)`, keeping only `x`. Backward computes each tile of `tokens` again.

    The ranks of a tp group make a tile together, so they go through equally many.
    """
    ops, (leaves, weights_of) = shard.mesh.ops, leaves_of(weights, parameters)
    sizes = shard.portion_sizes or [len(shard)]
    tiles = blocks_of(range(max(sizes)), -(-tokens // len(sizes))) or [range(0)]

    def on(tile: range) -> Callable[..., Tensors]:
        part = shard.derived(("tile", tile), lambda: shard.part(tile))
        return lambda x, *tensors: [layer(weights_of(*tensors), x, part)]

    def rows(x: Tensor, tile: range) -> Tensor:
        return ops.narrow(x, 0, range(len(shard))[tile.start : tile.stop])

    def forward(x: Tensor, *tensors: Tensor) -> tuple[Tensors, Tensors]:
        return [ops.concat([on(tile)(rows(x, tile), *tensors)[0] for tile in tiles])], [x, *tensors]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        (x, *tensors), dxs = saved, []
        totals = [ops.zeros(weight.shape, "float32") for weight in tensors]
        for tile in tiles:
            dx, *parts = ops.vjp(on(tile), [rows(x, tile), *tensors])[1]([rows(grads[0], tile)])
            dxs.append(dx)
            totals = [ops.accumulate(total, part) for total, part in zip(totals, parts, strict=True)]
        return [ops.concat(dxs), *map(ops.cast, totals, map(ops.dtype, tensors))]

    return ops.custom_vjp(forward, backward, x_TC, *leaves)[0]
