# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="name-defined"
"""The gated linear units of `GLUSpec` in one pass per direction, on a fused gate and up projection."""

from xsp.api.fused import Fused, Table
from xsp.api.kernels import Kernels
from xsp.api.ops import Tensor
from xsp.api.portable.pointwise import GLUSpec
from xsp_torch.triton.launch import TRITON, dense_rows, indices, kernel, load, tile, tile_grid, tl

_MAX_BLOCK = 512


@kernel("rows")
def _glu(
    x, y, dy, dx, rows, x_stride, dy_stride,
    ALPHA: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the output unless `y` is None, and the gradient unless `dy` is None."""
    row, column = indices(tl.program_id(0), ROWS)[:, None], indices(tl.program_id(1), BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    raw_gate, raw_up = load(x + row * x_stride + column, inside), load(x + row * x_stride + WIDTH + column, inside)
    gate, up = raw_gate, raw_up
    if LIMIT > 0:  # Unlike tl.minimum, tl.where keeps a NaN.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    sigmoid = tl.sigmoid(ALPHA * gate * (1 + CUBIC * gate * gate))
    if dy is not None:
        grad = load(dy + row * dy_stride + column, inside)
        slope = sigmoid + gate * sigmoid * (1 - sigmoid) * ALPHA * (1 + 3 * CUBIC * gate * gate)
        dgate, dup = grad * (up + OFFSET) * slope, grad * gate * sigmoid
        if LIMIT > 0:
            dgate, dup = tl.where(raw_gate > LIMIT, 0.0, dgate), tl.where(tl.abs(raw_up) > LIMIT, 0.0, dup)
        tl.store(dx + row * 2 * WIDTH + column, dgate, inside)
        tl.store(dx + row * 2 * WIDTH + WIDTH + column, dup, inside)
    if y is not None:
        tl.store(y + row * WIDTH + column, gate * sigmoid * (up + OFFSET), inside)


def _run(gate_up: Tensor, spec: GLUSpec, dy: Tensor | None, with_output: bool) -> tuple[Tensor, Tensor | None]:
    x, dy = dense_rows(gate_up), None if dy is None else dense_rows(dy)
    rows, width = len(x), x.shape[1] // 2
    y, dx = x.new_empty(rows, width) if with_output else None, None if dy is None else x.new_empty(x.shape)
    constants, formula = tile(width, _MAX_BLOCK), {name.upper(): value for name, value in spec._asdict().items()}
    constants["ROWS"] //= 2  # With full tiles, the backward pass spills registers on an A100.
    strides = x.stride(0), 0 if dy is None else dy.stride(0)
    _glu(tile_grid(rows, constants), x, y, dy, dx, rows, *strides, **formula, **constants)
    return dx, y


def _forward(kernels: Kernels, gate_up_TC: Tensor, spec: GLUSpec) -> Tensor:
    return _run(gate_up_TC, spec, None, True)[1]


def _backward(
    kernels: Kernels, dy_TC: Tensor, gate_up_TC: Tensor, spec: GLUSpec, recompute_output: bool
) -> tuple[Tensor, Tensor | None]:
    return _run(gate_up_TC, spec, dy_TC, recompute_output)


TABLE: Table = {"packed_glu": [Fused(TRITON, _forward)], "packed_glu_backward": [Fused(TRITON, _backward)]}
