"""The routed experts of an MoE layer. Expert parallelism (ep) shards the experts, and tp shards their features.

Axes: E this rank's experts, R the rows dispatched to them, C inputs, O outputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xsp.api.ops import Tensor, Tensors
from xsp.api.portable.pointwise import halves
from xsp.comm.mesh import MeshShard
from xsp.layout.shard import Ints
from xsp.layout.shard_dim import EvenShardDim, ShardDim
from xsp.nn.activation import SWIGLU, GatedActivation, activate
from xsp.nn.flat_weights import Matrix
from xsp.nn.init import ZEROS, NormalInit
from xsp.nn.lora.factors import lora_a_init
from xsp.nn.model import Model
from xsp.nn.parameter import EXPERT_WILDCARD, Layer, Parameter, Role, Weights

GATE_UP, DOWN = "gate_up_proj", "down_proj"
"""The names of the two tensors in which transformers 5 stacks a layer's experts."""


class Stacking(NamedTuple):
    """How a checkpoint stacks a layer's experts. The default is [experts, outputs, inputs], with the gate first."""

    transposed: tuple[str, ...] = ()
    """The stacks that are [experts, inputs, outputs]."""
    interleaved: bool = False
    """Whether the outputs of the gate and the up projection alternate."""


class ExpertLora(Layer):
    """The place of a LoRA adapter on every expert's `matrices`, which share one factor A. It has no dropout."""

    def __init__(self, name: str, matrices: Sequence[Parameter]) -> None:
        self.name, self.matrices = name, list(matrices)
        self.factors: list[Parameter] = []
        """A, followed by one B for each matrix, once `adapt` has been called."""
        self.scale = 0.0

    @property
    def modules(self) -> list[str]:
        """The module names by which PEFT refers to the experts' layers."""
        return [self.name.replace(EXPERT_WILDCARD, str(expert)) for expert in range(self.matrices[0].shape[0])]

    def adapt(self, rank: int, alpha: float, dropout: float) -> None:
        matrix = replace(self.matrices[0], requires_grad=True, role=Role.ADAPTER, packed_as="")
        experts, outputs, inputs = matrix.shape
        a_dim, b_dim = (matrix.tp_dim if matrix.axis == axis else None for axis in (2, 1))
        lora_a = replace(matrix, shape=(experts, rank, inputs), initial=lora_a_init(inputs), tp_dim=a_dim)
        lora_b = replace(matrix, shape=(experts, outputs, rank), initial=ZEROS, tp_dim=b_dim)
        self.factors = [
            replace(lora_a, name=f"{self.name}.lora_A.weight"),
            *(replace(lora_b, name=f"{each.name.removesuffix('.weight')}.lora_B.weight") for each in self.matrices),
        ]
        self.scale = alpha / rank

    def added_to(self, weights: Weights, x_RC: Tensor, ys: Tensors, counts: Ints, shard: MeshShard) -> Tensors:
        """Add the adapter's contribution, if there is one, to the output of each matrix."""
        if not self.factors:
            return ys
        lora_a, *lora_bs = self.factors
        low_RC = _grouped_linear(weights, [lora_a], x_RC, counts, shard) * self.scale
        return [y + _grouped_linear(weights, [b], low_RC, counts, shard) for y, b in zip(ys, lora_bs, strict=True)]


class Experts(Layer):
    """`count` gated MLPs with `inner` features each. A projection of all experts is one [E, O, C] parameter.

    `projections` are the names of an expert's gate, up and down projections. `stacking` describes the checkpoints of a
    family that stacks its experts: an export then does the same, and LoRA adapts gate and up together, as in PEFT.
    """

    def __init__(
        self,
        name: str,
        count: int,
        width: int,
        inner: int,
        initial: NormalInit,
        *,
        activation: GatedActivation = SWIGLU,
        bias: bool = False,
        projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        stacking: Stacking | None = None,
    ) -> None:
        self.name, self.count, self.activation, self.stacking = name, count, activation, stacking
        experts, features = EvenShardDim(count, "experts"), ShardDim(inner, "features of an expert")
        up = Parameter("", (count, inner, width), initial, tp_dim=features, axis=1, experts=experts)
        down, up = replace(up, shape=(count, width, inner), axis=2), replace(up, packed_as=f"{name}.{GATE_UP}")
        modules = [f"{name}.{EXPERT_WILDCARD}.{projection}" for projection in projections]
        self.gate, self.up, self.down = (
            ExpertLora(module, [replace(matrix, name=f"{module}.weight")])
            for module, matrix in zip(modules, (up, up, down), strict=True)
        )
        self.gate_up = ExpertLora(f"{name}.{EXPERT_WILDCARD}.{GATE_UP}", [*self.gate.matrices, *self.up.matrices])
        up_bias = Parameter("", (count, inner), ZEROS, weight_decay=False, tp_dim=features, axis=1, experts=experts)
        biases = (up_bias, up_bias, replace(up_bias, shape=(count, width), tp_dim=None))
        self.biases = [replace(b, name=f"{module}.bias") for module, b in zip(modules, biases, strict=True) if bias]

    @property
    def stacks(self) -> dict[str, list[Parameter]]:
        """The parameters in each stacked tensor, by the last part of the tensor's name."""
        stacks = {GATE_UP: self.gate_up.matrices, DOWN: self.down.matrices}
        return stacks | ({f"{GATE_UP}_bias": self.biases[:2], f"{DOWN}_bias": self.biases[2:]} if self.biases else {})

    @property
    def stack_adapters(self) -> dict[str, ExpertLora]:
        """The adapter of each stacked weight, by the stack's full name."""
        return {f"{self.name}.{GATE_UP}": self.gate_up, f"{self.name}.{DOWN}": self.down}

    def __call__(self, weights: Weights, x_RC: Tensor, counts: Ints, shard: MeshShard) -> Tensor:
        """Return this tp rank's partial sum of the outputs. `counts` has the number of consecutive rows per expert."""
        ops, gate_up_RO = shard.mesh.ops, self._gate_up(weights, x_RC, counts, shard)
        if self.biases:
            # With a matmul, a bias's gradient is summed in float32 and in a fixed order, unlike with a scatter-add.
            experts = np.arange(len(counts))
            identity_EE = ops.cast(ops.from_numpy(np.eye(len(counts), dtype=np.float32)), ops.dtype(x_RC))
            one_hot_RE = ops.take(identity_EE, ops.from_numpy(experts.repeat(counts)))
            *up_biases, down_bias = (weights[bias.name] for bias in self.biases)
            gate_up_RO = gate_up_RO + ops.matmul(one_hot_RE, ops.concat(up_biases, 1))
        inner_RC = activate(self.activation, shard.mesh.kernels, gate_up_RO)
        y_RO = _grouped_linear(weights, self.down.matrices, inner_RC, counts, shard)
        (y_RO,) = self.down.added_to(weights, inner_RC, [y_RO], counts, shard)
        return y_RO + ops.matmul(one_hot_RE, down_bias / shard.mesh.dims.tp) if self.biases else y_RO

    def _gate_up(self, weights: Weights, x_RC: Tensor, counts: Ints, shard: MeshShard) -> Tensor:
        ops, (gate, up) = shard.mesh.ops, self.gate_up.matrices
        if gate.requires_grad != up.requires_grad:  # They are in different flat buffers, so they need two matmuls.
            return ops.concat([_grouped_linear(weights, [matrix], x_RC, counts, shard) for matrix in (gate, up)], 1)
        gate_up_RO = _grouped_linear(weights, [gate, up], x_RC, counts, shard)
        if not (self.gate.factors or self.up.factors or self.gate_up.factors):
            return gate_up_RO
        gate_RO, up_RO = self.gate_up.added_to(weights, x_RC, halves(ops, gate_up_RO), counts, shard)
        parts = ((self.gate, gate_RO), (self.up, up_RO))
        return ops.concat([lora.added_to(weights, x_RC, [y_RO], counts, shard)[0] for lora, y_RO in parts], 1)


def experts_of(model: Model) -> list[Experts]:
    """Return the routed experts of each MoE layer."""
    return [layer for block in model.layers for layer in block.layers() if isinstance(layer, Experts)]


def _grouped_linear(weights: Weights, packed: list[Parameter], x_RC: Tensor, counts: Ints, shard: MeshShard) -> Tensor:
    """Multiply each expert's rows by its weights in one grouped GEMM."""
    ops, kernels = shard.mesh.ops, shard.mesh.kernels
    matrix = Matrix.packed(ops, weights, packed)
    y_RO = kernels.grouped_matmul(x_RC, matrix.values(), counts)
    if not (matrix.direct and matrix.inputs):
        return y_RO

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        def write(out_EOC: Tensor, add: bool, _: range) -> None:
            kernels.grouped_weight_gradient(out_EOC, grads[0], saved[0], counts, add)

        return [grads[0], *matrix.gradients(write)]

    # The kernel treats the weight as frozen. This node passes the output's gradient on, and writes the weight's.
    return ops.custom_vjp(lambda y, _: ([ops.reshape(y, y.shape)], [x_RC]), backward, y_RO, *matrix.inputs)[0]
