"""The activations of gated MLPs. Each combines the two halves of a fused gate and up projection."""

import math
from dataclasses import dataclass
from typing import Protocol

from xsp.api.kernels import Kernels
from xsp.api.ops import Tensor
from xsp.api.portable.pointwise import GLUSpec


class GatedActivation(Protocol):
    """A function from [tokens, 2 x features], where the gate comes first, to [tokens, features]."""

    def forward(self, kernels: Kernels, gate_up_TC: Tensor) -> Tensor: ...

    def backward(
        self, kernels: Kernels, dy_TC: Tensor, gate_up_TC: Tensor, recompute: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the input's gradient and, if `recompute` is set, the output."""


class _SiLU:
    def forward(self, kernels: Kernels, gate_up_TC: Tensor) -> Tensor:
        return kernels.packed_swiglu_forward(gate_up_TC)

    def backward(
        self, kernels: Kernels, dy_TC: Tensor, gate_up_TC: Tensor, recompute: bool
    ) -> tuple[Tensor, Tensor | None]:
        return kernels.packed_swiglu_backward(dy_TC, gate_up_TC, recompute)


@dataclass(frozen=True)
class _GLU:
    spec: GLUSpec

    def forward(self, kernels: Kernels, gate_up_TC: Tensor) -> Tensor:
        return kernels.packed_glu_forward(gate_up_TC, self.spec)

    def backward(
        self, kernels: Kernels, dy_TC: Tensor, gate_up_TC: Tensor, recompute: bool
    ) -> tuple[Tensor, Tensor | None]:
        return kernels.packed_glu_backward(dy_TC, gate_up_TC, self.spec, recompute)


SWIGLU: GatedActivation = _SiLU()
"""`silu(gate) * up`."""
GEGLU: GatedActivation = _GLU(GLUSpec(alpha=2 * math.sqrt(2 / math.pi), cubic=0.044715))
"""`gelu(gate, approximate="tanh") * up`, written with the identity 1 + tanh(x) = 2 sigmoid(2x)."""


def clamped_swiglu(alpha: float, limit: float) -> GatedActivation:
    """Return gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`, whose inputs are clamped to `limit`."""
    return _GLU(GLUSpec(alpha=alpha, limit=limit, offset=1.0))


def activate(activation: GatedActivation, kernels: Kernels, gate_up_TC: Tensor) -> Tensor:
    """Apply `activation` as an autograd node that saves only its input."""
    return kernels.ops.custom_vjp(
        lambda x: ([activation.forward(kernels, x)], [x]),
        lambda saved, grads: activation.backward(kernels, grads[0], saved[0], False)[:1],
        gate_up_TC,
    )[0]
