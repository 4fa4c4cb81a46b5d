"""The portable RMSNorm, RoPE and GLU kernels. See `Kernels` for the contracts.

The functions with a `kernels` argument are composed of simpler kernels, so they use a backend's fused versions.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from xsp.api.axes import Axes
from xsp.api.ops import Ops, Tensor, Tensors

if TYPE_CHECKING:
    from xsp.api.kernels import Kernels


class QKVSpec(NamedTuple):
    """The layout of a fused QKV projection, and the QK-norm and RoPE settings of its heads."""

    heads: int
    kv_heads: int
    dim: int
    gated: bool = False
    """Whether each query head is followed by `dim` output gates, as in Qwen3.5."""
    eps: float = 0.0
    centred: bool = False
    """Whether the norms are zero-centred, which means that they multiply by 1 + weight."""
    interleaved: bool = False
    """Whether RoPE is interleaved, as in GPT-J. The output is in rotate-half order, which changes no score."""
    scale: float = 1.0
    """YaRN's attention factor, which multiplies the rotated part of each head."""

    @property
    def widths(self) -> list[int]:
        """The numbers of columns of Q (including its gates), K and V."""
        return [self.heads * self.dim * (1 + self.gated), self.kv_heads * self.dim, self.kv_heads * self.dim]


class GLUSpec(NamedTuple):
    """The gated linear unit `gate * sigmoid(alpha * (gate + cubic * gate ** 3)) * (up + offset)`."""

    alpha: float
    cubic: float = 0.0
    limit: float = 0.0
    """If it is not 0, the gate is first clamped to at most `limit`, and up to [-limit, limit]."""
    offset: float = 0.0


def rms_norm(
    ops: Ops, x_TC: Tensor, weight_C: Tensor, eps: float, average: Callable[[Tensor], Tensor] = lambda mean: mean
) -> Tensor:
    """If each rank has only some of the features, `average` returns the mean over the ranks of a [T, 1] tensor."""
    dtype, width = ops.dtype(x_TC), x_TC.shape[1]

    def forward(x: Tensor, weight: Tensor) -> tuple[Tensors, Tensors]:
        x_fp32 = ops.cast(x, "float32")
        rstd = ops.rsqrt(average(ops.sum(x_fp32 * x_fp32, 1, keep=True) / width) + eps)
        return [ops.cast(x_fp32 * rstd, dtype) * weight], [x, weight, rstd]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        x, weight, rstd, dy = (ops.cast(tensor, "float32") for tensor in (*saved, *grads))
        x_hat, dx_hat = x * rstd, dy * weight
        dx = (dx_hat - x_hat * average(ops.sum(dx_hat * x_hat, 1, keep=True) / width)) * rstd
        return [ops.cast(dx, dtype), ops.cast(ops.sum(dy * x_hat, 0), dtype)]

    return ops.custom_vjp(forward, backward, x_TC, weight_C)[0]


def centred_rms_norm(kernels: "Kernels", x_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
    # In a 16-bit dtype, adding 1 would lose most of the precision of a small weight.
    ops = kernels.ops
    y_fp32_TC = kernels.rms_norm(ops.cast(x_TC, "float32"), ops.cast(weight_C, "float32") + 1.0, eps)
    return ops.cast(y_fp32_TC, ops.dtype(x_TC))


def rotary(ops: Ops, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
    dtype, half = ops.dtype(x_THD), x_THD.shape[2] // 2

    def rotate(x: Tensor, sin: Tensor) -> Tensor:
        x_fp32 = ops.cast(x, "float32")
        first, second = ops.split(x_fp32, [half, half], 2)
        return ops.cast(x_fp32 * cos_T1D + ops.concat([-second, first], 2) * sin, dtype)

    return ops.custom_vjp(lambda x: ([rotate(x, sin_T1D)], []), lambda _, dy: [rotate(dy[0], -sin_T1D)], x_THD)[0]


def rope(
    kernels: "Kernels", x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor, interleaved: bool, scale: float
) -> Tensor:
    """Apply RoPE to the first elements of each head, as many as the tables are wide. See `QKVSpec` for the options."""
    ops, rotary_dim, dim = kernels.ops, cos_T1D.shape[2], x_THD.shape[2]
    x_THD, *rest = ops.split(x_THD, [rotary_dim, dim - rotary_dim], 2) if dim > rotary_dim else [x_THD]
    axes = Axes(ops, "rotary", pairs=rotary_dim // 2, two=2)
    axes.check(x_THD, "tokens heads (two pairs)")
    if interleaved:
        x_THD = axes.reshape(x_THD, "tokens heads (pairs two) -> tokens heads (two pairs)")
    rotated_THD = kernels.rotary(x_THD, cos_T1D, sin_T1D)
    return ops.concat([rotated_THD if scale == 1 else rotated_THD * scale, *rest], 2)


def qk_norm_rotary(
    kernels: "Kernels", qkv_TC: Tensor, norms: Tensors, cos_T1D: Tensor, sin_T1D: Tensor, spec: QKVSpec
) -> Tensors:
    ops, axes = kernels.ops, Axes(kernels.ops, "qk_norm_rotary", tokens=qkv_TC.shape[0])
    norm = kernels.centred_rms_norm if spec.centred else kernels.rms_norm
    q, k, v = (
        ops.reshape(x, [x.shape[0], heads, x.shape[1] // heads])
        for x, heads in zip(ops.split(qkv_TC, spec.widths, 1), (spec.heads, spec.kv_heads, spec.kv_heads), strict=True)
    )
    q, *gate = ops.split(q, [spec.dim] * 2, 2) if spec.gated else [q]

    def normed(x_THD: Tensor, weight_D: Tensor) -> Tensor:
        rows = norm(axes.reshape(x_THD, "tokens heads dim -> (tokens heads) dim"), weight_D, spec.eps)
        return ops.reshape(rows, x_THD.shape)

    q, k = map(normed, (q, k), norms) if norms else (q, k)
    rotated = [rope(kernels, x, cos_T1D, sin_T1D, spec.interleaved, spec.scale) for x in (q, k)]
    # Copy V and the gates, because saving a view for backward would keep the entire projection alive.
    return [*rotated, *map(ops.copy, (v, *gate))]


def swiglu(ops: Ops, gate_TC: Tensor, up_TC: Tensor) -> Tensor:
    dtype = ops.dtype(gate_TC)

    def forward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
        gate, up = (ops.cast(tensor, "float32") for tensor in inputs)
        return [ops.cast(gate * ops.sigmoid(gate) * up, dtype)], inputs

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        gate, up, dy = (ops.cast(tensor, "float32") for tensor in (*saved, *grads))
        sigmoid = ops.sigmoid(gate)
        silu = gate * sigmoid
        return [ops.cast(dy * up * (sigmoid + silu - silu * sigmoid), dtype), ops.cast(dy * silu, dtype)]

    return ops.custom_vjp(forward, backward, gate_TC, up_TC)[0]


def glu(ops: Ops, gate_up_TC: Tensor, spec: GLUSpec) -> Tensor:
    gate, up = halves(ops, ops.cast(gate_up_TC, "float32"))
    if spec.limit:
        floor = ops.zeros([], "float32") - spec.limit
        gate, up = -ops.maximum(-gate, floor), ops.maximum(-ops.maximum(-up, floor), floor)
    sigmoid = ops.sigmoid((gate + gate * gate * gate * spec.cubic if spec.cubic else gate) * spec.alpha)
    return ops.cast(gate * sigmoid * (up + spec.offset if spec.offset else up), ops.dtype(gate_up_TC))


def softplus(ops: Ops, x: Tensor) -> Tensor:
    """Return log(1 + exp(x)) of a float32 tensor, which is also -logsigmoid(-x)."""

    def forward(x: Tensor) -> tuple[Tensors, Tensors]:
        above = ops.maximum(x, ops.zeros([], "float32"))
        return [above + ops.log(ops.exp(x - above * 2.0) + 1.0)], [x]

    return ops.custom_vjp(forward, lambda saved, grads: [grads[0] * ops.sigmoid(saved[0])], x)[0]


def is_positive(ops: Ops, x: Tensor) -> Tensor:
    """Return 1 where a float32 tensor is above 0, and 0 elsewhere. This is for metrics, and has no useful gradient."""
    above = ops.maximum(x, ops.zeros([], "float32"))
    return above / (above + 1e-30)


def halves(ops: Ops, gate_up_TC: Tensor) -> Tensors:
    """Split a fused projection into its gate and up halves."""
    return ops.split(gate_up_TC, [gate_up_TC.shape[1] // 2] * 2, 1)
