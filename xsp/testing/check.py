"""A check, and the ways in which one holds a backend's results against float64."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Ops, Tensor, Tensors, numpy_dtype
from xsp.api.selfcheck import TOLERANCES, relative_error
from xsp.comm.mesh import Mesh

Array = NDArray[Any]
LAYOUTS = ("contiguous", "strided")


class Check(NamedTuple):
    name: str
    run: Callable[[Mesh], None]
    """Raises if the backend does not conform."""


class NonconformanceError(AssertionError):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NonconformanceError(otherwise)


def draw(shape: Sequence[int], dtype: str, *seed: int) -> Array:
    """Float64 values that `dtype` holds exactly."""
    return np.random.default_rng(seed).standard_normal(shape).astype(numpy_dtype(dtype)).astype(np.float64)


def place(ops: Ops, values: Array, dtype: str, layout: str = "contiguous") -> Tensor:
    """A tensor of `values`. A strided one has its axes reversed in memory, and lies inside a larger tensor."""
    if layout == "contiguous" or not values.ndim:
        return ops.from_numpy(values.astype(numpy_dtype(dtype)))
    larger = ops.from_numpy(np.pad(values.T, [(0, 0)] * (values.ndim - 1) + [(1, 2)]).astype(numpy_dtype(dtype)))
    return ops.permute(ops.narrow(larger, values.ndim - 1, range(1, 1 + len(values))), range(values.ndim)[::-1])


def expect(ops: Ops, what: str, found: Tensor, expected: Array, dtype: str, precision: str | None = None) -> None:
    """`found` must be of `dtype`, and as close as `precision` allows: a dtype, by default that one, or "exact"."""
    require(tuple(found.shape) == expected.shape, f"{what} has shape {list(found.shape)}, not {list(expected.shape)}")
    require(ops.dtype(found) == dtype, f"{what} is {ops.dtype(found)}, not {dtype}")
    error, allowed = relative_error(ops.to_numpy(found), expected), TOLERANCES.get(precision or dtype, 0.0)
    require(error <= allowed, f"{what} is off by {error:.1e}, where {allowed:.0e} is allowed")


def both_ways(
    ops: Ops,
    function: Callable[..., Tensor],
    reference: Callable[..., Array],
    inputs: Sequence[Array],
    dtype: str,
    layout: str,
) -> None:
    """The result, and each input's gradient against the reference's central differences."""
    expected = np.asarray(reference(*inputs))
    seed = draw(expected.shape, dtype, 99)
    tensors, grad = [place(ops, x, dtype, layout) for x in inputs], place(ops, seed, dtype, layout)
    litter(ops, [grad, *tensors])
    (found,), pullback = ops.vjp(lambda *xs: [function(*xs)], tensors)
    expect(ops, "the result", found, expected, dtype)
    litter(ops, [grad, *tensors])
    for number, pair in enumerate(zip(pullback([grad]), slopes(reference, inputs, seed), strict=True)):
        expect(ops, f"the gradient of input {number}", *pair, dtype)
        require((ops.to_numpy(tensors[number]) == inputs[number]).all(), f"input {number} was overwritten")


def litter(ops: Ops, like: Tensors) -> None:
    """Leave freed memory that is not zero, so that a result which was never written shows."""
    garbage = [ops.zeros(x.shape, ops.dtype(x)) + 7.0 for x in like]
    garbage.clear()


def slopes(reference: Callable[..., Array], inputs: Sequence[Array], seed: Array) -> list[Array]:
    """Each input's gradient by central differences, given that of the output."""
    return [_slope(reference, inputs, number, seed) for number in range(len(inputs))]


def _slope(reference: Callable[..., Array], inputs: Sequence[Array], number: int, seed: Array) -> Array:
    step, moved = 1e-6, [x.copy() for x in inputs]
    slope = np.zeros(inputs[number].shape)
    for index in np.ndindex(slope.shape):
        for sign in (1, -1):
            moved[number][index] = inputs[number][index] + sign * step
            slope[index] += sign * np.sum(reference(*moved) * seed) / (2 * step)
        moved[number][index] = inputs[number][index]
    return slope
