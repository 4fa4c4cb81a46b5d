"""Checks of the per-token kernels: RMSNorm, RoPE, SwiGLU, the causal convolution and the cross-entropy loss."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.portable.pointwise import GLUSpec, QKVSpec
from xsp.comm.mesh import Mesh
from xsp.testing import reference
from xsp.testing.check import (
    LAYOUTS,
    Array,
    Check,
    check_forward_backward,
    draw,
    expect,
    numerical_gradients,
    place,
    require,
)

_EPS = 0.25


class _Rows(NamedTuple):
    tokens: int
    width: int
    dtype: str
    layout: str = "contiguous"

    def arrays(self, count: int) -> list[Array]:
        return [draw([self.tokens, self.width], self.dtype, seed) for seed in range(count)]

    def weight(self, seed: int = 9) -> Array:
        return draw([self.width], self.dtype, seed)

    def place(self, ops: Ops, x: Array) -> Tensor:
        return place(ops, x, self.dtype, self.layout)

    def compare(self, ops: Ops, found: Callable[..., Tensor], expected: Callable[..., Array], *inputs: Array) -> None:
        check_forward_backward(ops, found, expected, inputs, self.dtype, self.layout)


_QKV = {
    "no norms": (QKVSpec(2, 1, 0), 1),
    "norms": (QKVSpec(2, 1, 0, eps=_EPS), 1),
    "gates, centred norms and partial RoPE": (QKVSpec(2, 1, 0, gated=True, eps=_EPS, centred=True), 2),
    "interleaved and scaled": (QKVSpec(1, 1, 0, interleaved=True, scale=1.25), 2),
}
"""Each case has a spec, and the ratio of the head dimension to the dimension that RoPE rotates."""
_CONVOLUTIONS = {"one document": ([9], 4), "short documents": ([1, 6, 2, 1, 3], 4), "two taps": ([3, 2], 2)}


def checks(dtype: str) -> Iterator[Check]:
    kernels: dict[str, Callable[[_Rows, Mesh], None]] = {
        "rms_norm": partial(_rms_norm, False),
        "centred_rms_norm": partial(_rms_norm, True),
        "add_rms_norm": partial(_add_rms_norm, False, 2),
        "add_rms_norm, centred": partial(_add_rms_norm, True, 2),
        "add_rms_norm, no branch": partial(_add_rms_norm, False, 1),
        "gated_rms_norm": _gated_rms_norm,
        "rotary": _rotary,
        **{f"qk_norm_rotary, {name}": partial(_qk_norm_rotary, *case) for name, case in _QKV.items()},
        "swiglu": _swiglu,
        "packed_swiglu": _packed_swiglu,
        "packed_glu": _packed_glu,
        "softmax_loss": _softmax_loss,
        "parallel_softmax_loss": _parallel_softmax_loss,
    }
    variants = {layout: _Rows(3, 16, dtype, layout) for layout in LAYOUTS}
    variants |= {"width 6": _Rows(3, 6, dtype), "empty": _Rows(0, 16, dtype)}
    for variant, rows in variants.items():
        for name, check in kernels.items():
            yield Check(f"{name}, {variant}", partial(check, rows))
        for name, (lengths, kernel_size) in _CONVOLUTIONS.items() if rows.tokens else ():
            check = partial(_conv_silu, lengths, kernel_size)
            yield Check(f"conv_silu, {name}, {variant}", partial(check, rows._replace(tokens=sum(lengths))))


def _norm(x: Array, weight: Array) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + _EPS) * weight)


def _silu(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-x)))


def _rms_norm(centred: bool, rows: _Rows, mesh: Mesh) -> None:
    kernel = partial(mesh.kernels.centred_rms_norm if centred else mesh.kernels.rms_norm, eps=_EPS)
    rows.compare(mesh.ops, kernel, lambda x, weight: _norm(x, weight + centred), *rows.arrays(1), rows.weight())


def _add_rms_norm(centred: bool, inputs: int, rows: _Rows, mesh: Mesh) -> None:
    def found(weight: Tensor, x: Tensor, branch: Tensor | None = None) -> Tensor:
        return mesh.ops.concat(mesh.kernels.add_rms_norm(x, branch, weight, _EPS, centred), 1)

    def expected(weight: Array, *xs: Array) -> Array:
        return np.hstack([_norm(stream := np.sum(xs, 0), weight + centred), stream])

    rows.compare(mesh.ops, found, expected, rows.weight(), *rows.arrays(inputs))


def _gated_rms_norm(rows: _Rows, mesh: Mesh) -> None:
    kernel = partial(mesh.kernels.gated_rms_norm, eps=_EPS)
    rows.compare(mesh.ops, kernel, lambda x, gate, w: _silu(gate) * _norm(x, w), *rows.arrays(2), rows.weight())


def _angles(ops: Ops, tokens: int, span: int) -> tuple[Array, Tensors]:
    """Return random RoPE rotations, both as complex numbers and as the kernels' cos and sin tables."""
    rotations = np.exp(1j * draw([tokens, 1, span // 2], "float32", 1))
    return rotations, [place(ops, np.tile(part, 2), "float32") for part in (rotations.real, rotations.imag)]


def _rotated(x: Array, rotations: Array, interleaved: bool = False) -> Array:
    half = rotations.shape[2]
    first, second = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else np.s_[:half, half : 2 * half]
    pairs = (x[..., first] + 1j * x[..., second]) * rotations
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], 2)


def _rotary(rows: _Rows, mesh: Mesh) -> None:
    rotations, (cos, sin) = _angles(mesh.ops, rows.tokens, rows.width)
    x = draw([rows.tokens, 2, rows.width], rows.dtype, 0)
    rows.compare(mesh.ops, lambda x: mesh.kernels.rotary(x, cos, sin), lambda x: _rotated(x, rotations), x)


def _qk_norm_rotary(spec: QKVSpec, fraction: int, rows: _Rows, mesh: Mesh) -> None:
    spec = spec._replace(dim=rows.width)
    rotations, (cos, sin) = _angles(mesh.ops, rows.tokens, spec.dim // fraction // 2 * 2)

    def found(qkv: Tensor, *norms: Tensor) -> Tensor:
        return mesh.ops.concat(mesh.kernels.qk_norm_rotary(qkv, norms, cos, sin, spec), 1)

    def expected(qkv: Array, *norms: Array) -> Array:
        heads = qkv.reshape(rows.tokens, sum(spec.widths) // spec.dim, spec.dim)
        q, k, v = np.split(heads, [-2 * spec.kv_heads, -spec.kv_heads], 1)
        q, *gates = (q[:, ::2], q[:, 1::2]) if spec.gated else (q,)
        q, k = (_norm(x, weight + spec.centred) for x, weight in zip((q, k), norms, strict=True)) if norms else (q, k)
        return np.concatenate([*(_rotated(x, rotations * spec.scale, spec.interleaved) for x in (q, k)), v, *gates], 1)

    norms = [rows.weight(seed) for seed in (8, 9)] if spec.eps else []
    rows.compare(mesh.ops, found, expected, draw([rows.tokens, sum(spec.widths)], rows.dtype, 0), *norms)


def _swiglu(rows: _Rows, mesh: Mesh) -> None:
    rows.compare(mesh.ops, mesh.kernels.swiglu, lambda gate, up: _silu(gate) * up, *rows.arrays(2))


def _packed_swiglu(rows: _Rows, mesh: Mesh) -> None:
    ops, (gate, up, dy) = mesh.ops, rows.arrays(3)
    packed, y = rows.place(ops, np.hstack([gate, up])), _silu(gate) * up
    dpacked = np.hstack(numerical_gradients(lambda gate, up: _silu(gate) * up, [gate, up], dy))
    expect(ops, "the result", mesh.kernels.packed_swiglu_forward(packed), y, rows.dtype)
    for recompute in (False, True):
        grad, recomputed = mesh.kernels.packed_swiglu_backward(rows.place(ops, dy), packed, recompute)
        expect(ops, "the gradient", grad, dpacked, rows.dtype)
    expect(ops, "the result that backward recomputes", recomputed, y, rows.dtype)


def _packed_glu(rows: _Rows, mesh: Mesh) -> None:
    ops, (gate, up, dy), spec = mesh.ops, rows.arrays(3), GLUSpec(1.7, cubic=0.04, limit=1.3, offset=1.0)

    def expected(gate: Array, up: Array) -> Array:
        gate, up = np.minimum(gate, spec.limit), np.clip(up, -spec.limit, spec.limit)
        result: Array = gate / (1 + np.exp(-spec.alpha * (gate + spec.cubic * gate**3))) * (up + spec.offset)
        return result

    packed, y = rows.place(ops, np.hstack([gate, up])), expected(gate, up)
    grad, recomputed = mesh.kernels.packed_glu_backward(rows.place(ops, dy), packed, spec, True)
    expect(ops, "the result", mesh.kernels.packed_glu_forward(packed, spec), y, rows.dtype)
    expect(ops, "the gradient", grad, np.hstack(numerical_gradients(expected, [gate, up], dy)), rows.dtype)
    expect(ops, "the result that backward recomputes", recomputed, y, rows.dtype)


def _conv_silu(lengths: Sequence[int], width: int, rows: _Rows, mesh: Mesh) -> None:
    ops, bounds, (x, dy), weight = (
        mesh.ops,
        np.cumsum([0, *lengths]),
        rows.arrays(2),
        draw([rows.width, width], rows.dtype),
    )
    positions = np.concatenate([np.arange(length) for length in lengths])[:, None]

    def expected(x: Array, weight: Array) -> Array:
        terms = [np.roll(x, back, 0) * (positions >= back) * weight[:, -1 - back] for back in range(width)]
        return _silu(np.sum(terms, 0))

    given, (dx, dweight) = (
        [rows.place(ops, array) for array in (x, weight)],
        numerical_gradients(expected, [x, weight], dy),
    )
    expect(
        ops, "the result", mesh.kernels.conv_silu_forward(given[0], given[1], bounds), expected(x, weight), rows.dtype
    )
    for requires_grad in (False, True):
        grads = mesh.kernels.conv_silu_backward(rows.place(ops, dy), given[0], given[1], bounds, requires_grad)
        expect(ops, "the input's gradient", grads[0], dx, rows.dtype)
    expect(ops, "the weight's gradient", grads[1], dweight, "float32", rows.dtype)


def _softmax_loss(rows: _Rows, mesh: Mesh) -> None:
    logits, targets = rows.arrays(1)[0] * 4, np.arange(rows.tokens) * 2
    chosen, p = np.equal.outer(targets, np.arange(rows.width)), reference.softmax(logits)
    loss, grad = mesh.kernels.softmax_loss(rows.place(mesh.ops, logits), targets)
    expect(mesh.ops, "the loss", loss, -np.log(p[chosen]), "float32")
    expect(mesh.ops, "the gradient", grad, p - chosen, rows.dtype)


def _parallel_softmax_loss(rows: _Rows, mesh: Mesh) -> None:
    """Check the vocabulary-parallel loss on the middle of three shards, with one target in each shard."""
    ops, own, calls = mesh.ops, slice(rows.width, 2 * rows.width), []
    logits, targets = np.hstack(rows.arrays(3)) * 4, np.arange(rows.tokens) * (rows.width + 1)
    chosen, p = np.equal.outer(targets, np.arange(3 * rows.width)), reference.softmax(logits)

    def combine(lse_T: Tensor) -> Tensor:
        calls.append(ops.copy(lse_T))
        return place(ops, np.log(np.exp(logits).sum(1)), "float32")

    loss, grad = mesh.kernels.parallel_softmax_loss(rows.place(ops, logits[:, own]), targets - own.start, combine)
    require(len(calls) == 1, f"combine was called {len(calls)} times")
    expect(ops, "this shard's log-sum-exp", calls[0], np.log(np.exp(logits[:, own]).sum(1)), "float32")
    expect(ops, "the loss", loss, -(np.log(p) * chosen)[:, own].sum(1), "float32")
    expect(ops, "the gradient", grad, (p - chosen)[:, own], rows.dtype)
