"""The gated feed-forward layer."""

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import MeshShard
from xsp.layout.units import Units
from xsp.nn.initial import Initial
from xsp.nn.linear import ColumnLinear, RowLinear, project
from xsp.nn.model import Memo
from xsp.nn.parameter import Layer, Weights
from xsp.nn.projection import Activation
from xsp.nn.tiled import tiled


class SwiGLU(Layer):
    """`fused` names a checkpoint's one projection for both halves, the gate first."""

    def __init__(
        self,
        name: str,
        width: int,
        inner: int,
        initial: Initial,
        *,
        bias: bool = False,
        fused: str | None = None,
        down: str = "down_proj",
    ) -> None:
        half = Units(inner, "MLP features")
        parts = {fused: [half, half]} if fused else {"gate_proj": [half], "up_proj": [half]}
        self.up = [ColumnLinear(f"{name}.{of}", width, held, initial, bias=bias) for of, held in parts.items()]
        self.down = RowLinear(f"{name}.{down}", half, width, initial, bias=bias)

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: Memo) -> Tensor:
        if memo.mlp_tile:
            return tiled(self._whole, self.parameters, weights, x_TC, shard, memo.mlp_tile)
        return self._whole(weights, x_TC, shard)

    def _whole(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensor:
        return self.down.summed(weights, self.term(weights, x_TC, shard), shard)

    def term(self, weights: Weights, x_TC: Tensor, shard: MeshShard) -> Tensor:
        """Before the sum over tp."""
        kernels = shard.mesh.kernels

        def backward(dy_TC: Tensor, inputs: Tensors, again: bool) -> tuple[Tensors, Tensor | None]:
            grad_TC, y_TC = kernels.packed_swiglu_backward(dy_TC, inputs[0], again)
            return [grad_TC], y_TC

        gate_up = project([self.up], weights, x_TC, shard)
        return self.down.term_after(weights, Activation(kernels.packed_swiglu_forward, backward), gate_up, shard)
