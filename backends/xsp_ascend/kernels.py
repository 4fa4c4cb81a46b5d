"""The kernels on CANN's fused operators. A framework supplies only the `fused_*` calls, none with a gradient.

Every tensor that reaches such a call is contiguous, is not empty, and is within the operator's documented limits.
"""

from abc import abstractmethod
from collections import deque
from typing import NamedTuple

from xsp.api.ops import FLOATS, Ops, Tensor, Tensors
from xsp_ascend.attention import AscendAttention

MINDSPORE_OPERATORS = {
    "attention": "FlashAttentionScore",
    "attention_backward": "FlashAttentionScoreGrad",
    "rms_norm": "RmsNorm",
    "rotary": "RotaryPositionEmbedding",
    "swiglu": "Swiglu",
    "top_experts": "TopkExt",
    "grouped_matmul": "GmmV2",
    "adamw": "AdamW",
}
"""Here, since a check on shapes alone names them where there is no MindSpore."""

_WIDEST_ROTARY = 894
_MOST_ROTARY_HEADS = 999


class _Tables(NamedTuple):
    """Rotary tables as the operator takes them: [1, T, 1, D], in the dtype of its input."""

    source: Tensors
    cos: Tensor
    sin: Tensor


class AscendKernels(AscendAttention):
    def __init__(self, ops: Ops) -> None:
        super().__init__(ops)
        # Layers share their tables, so these are cast once a pack.
        self._recent_tables: deque[_Tables] = deque(maxlen=2)

    @abstractmethod
    def fused_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensors:
        """The output, and the float32 inverse root of each row's mean square."""

    @abstractmethod
    def fused_rms_norm_grad(self, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Tensors:
        """The gradients of `x` and of the weight. The second may be float32."""

    @abstractmethod
    def fused_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Of [1, T, H, D] and tables of [1, T, 1, D] within [-1, 1], in the mode that pairs the two halves."""

    @abstractmethod
    def fused_swiglu(self, gate_up: Tensor) -> Tensor:
        """Of [T, 2C], the gate first."""

    @abstractmethod
    def fused_swiglu_grad(self, dy: Tensor, gate_up: Tensor) -> Tensor: ...

    def rms_norm(self, x_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
        ops, dtype = self.ops, self.ops.dtype(weight_C)
        limits = {"eps must be in (0, 1]": 0 < eps <= 1, "input and weight need one dtype": ops.dtype(x_TC) == dtype}
        if not self._takes("rms_norm", x_TC, limits):
            return super().rms_norm(x_TC, weight_C, eps)

        def forward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            x, weight = map(ops.contiguous, inputs)
            y, rstd = self.fused_rms_norm(x, weight, float(eps))
            # The inputs themselves are saved: a copy of a sharded weight could not be released.
            return [y], [*inputs, rstd]

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            dx, dweight = self.fused_rms_norm_grad(*map(ops.contiguous, (*grads, *saved)))
            return [dx, ops.cast(dweight, dtype)]

        return ops.custom_vjp(forward, backward, x_TC, weight_C)[0]

    def rotary(self, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        ops, shape = self.ops, tuple(x_THD.shape)
        limits = {
            f"CANN takes heads of width {_WIDEST_ROTARY} at most": shape[2] <= _WIDEST_ROTARY,
            f"CANN takes {_MOST_ROTARY_HEADS} heads at most": shape[1] <= _MOST_ROTARY_HEADS,
        }
        if not self._takes("rotary", x_THD, limits):
            return super().rotary(x_THD, cos_T1D, sin_T1D)
        _, cos, sin = self._tables(cos_T1D, sin_T1D, ops.dtype(x_THD))

        def turn(x: Tensor, sin: Tensor) -> Tensor:
            return ops.reshape(self.fused_rotary(ops.contiguous(ops.reshape(x, [1, *shape])), cos, sin), shape)

        # Turning back is the gradient. The vendor's own would keep the input as well.
        return ops.custom_vjp(lambda x: ([turn(x, sin)], []), lambda _, dy: [turn(dy[0], -sin)], x_THD)[0]

    def swiglu(self, gate_TC: Tensor, up_TC: Tensor) -> Tensor:
        ops, width = self.ops, gate_TC.shape[1]
        if not self._takes("swiglu", gate_TC, {}):
            return super().swiglu(gate_TC, up_TC)

        def forward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            gate_up = ops.contiguous(ops.concat(inputs, 1))
            return [self.fused_swiglu(gate_up)], [gate_up]

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            return ops.split(self.fused_swiglu_grad(ops.contiguous(grads[0]), saved[0]), [width, width], 1)

        return ops.custom_vjp(forward, backward, gate_TC, up_TC)[0]

    def _takes(self, kernel: str, x: Tensor, limits: dict[str, bool]) -> bool:
        """Whether the fused operator runs, which it does if every limit is kept. Either way that is recorded."""
        dtype = self.ops.dtype(x)
        common = {"CANN takes no empty tensor": all(x.shape), f"CANN takes no {dtype}": dtype in FLOATS}
        for limit, kept in (common | limits).items():
            if not kept:
                self.decline(kernel, limit)
                return False
        self.ran(kernel, self.operators[kernel])
        return True

    def _tables(self, cos_T1D: Tensor, sin_T1D: Tensor, dtype: str) -> _Tables:
        ops, source = self.ops, (cos_T1D, sin_T1D)
        for tables in self._recent_tables:
            if tables.source[0] is cos_T1D and tables.source[1] is sin_T1D and ops.dtype(tables.cos) == dtype:
                return tables
        cos, sin = (ops.contiguous(ops.reshape(ops.cast(x, dtype), [1, *x.shape])) for x in source)
        self._recent_tables.append(_Tables(source, cos, sin))
        return self._recent_tables[-1]
