"""The two low-rank factors that LoRA adds to a linear layer."""

from collections.abc import Sequence

from xsp.api.ops import Tensor
from xsp.comm.mesh import MeshShard
from xsp.nn.dropout import kept
from xsp.nn.initial import ZEROS, Initial
from xsp.nn.parameter import Layer, Parameter

ALL_LINEAR = "all-linear"


def down_initial(inputs: int) -> Initial:
    """With the spread of PEFT's uniform values."""
    return Initial(spread=(3 * inputs) ** -0.5)


class Adapter(Layer):
    """The factors are divided as the layer's `matrices` are: one along their inputs, the other along their outputs."""

    def __init__(self, name: str, matrices: Sequence[Parameter], rank: int, alpha: float, dropout: float) -> None:
        self.name, self.dropout, self.scale = name, dropout, alpha / rank / (1 - dropout)
        inputs, outputs = matrices[0].shape[1], sum(matrix.shape[0] for matrix in matrices)
        columns = matrices[0].units if matrices[0].axis else None
        self.down = Parameter(f"{name}.lora_A.weight", (rank, inputs), down_initial(inputs), units=columns, axis=1)
        up = Parameter(f"{name}.lora_B.weight", (outputs, rank), ZEROS)
        parts = [matrix.units for matrix in matrices if matrix.units and not matrix.axis]
        self.ups = up.in_parts(parts) if parts else [up]

    def drops(self, shard: MeshShard) -> bool:
        return bool(self.dropout) and shard.noise is not None

    def factor(self, shard: MeshShard) -> float:
        """What its term is multiplied by: alpha / rank, and in training the factor that makes up for dropout."""
        return self.scale if self.drops(shard) else self.scale * (1 - self.dropout)

    def dropped(self, x_TC: Tensor, shard: MeshShard) -> Tensor:
        """With zeros for what dropout removes, and not yet scaled."""
        if not self.drops(shard):
            return x_TC
        columns = self.down.piece(shard.mesh.grid, shard.mesh.rank).box[1]
        return x_TC * kept(self.name, self.dropout, self.down.shape[1], columns, shard, shard.mesh.ops.dtype(x_TC))
