# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="name-defined"
"""Launching a Triton kernel, or counting it on meta tensors, which needs no Triton.

Triton compiles a kernel again for each new `tl.constexpr`, and when an integer becomes 1 or a multiple of 16. So a
model's widths are constants, and whatever changes with the pack is declared as `varying`. Nothing is autotuned.
A number for each row is best loaded as a vector, and given its second axis afterwards: otherwise a thread loads it once
for each of its columns.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from xsp.api.ops import Tensor
from xsp_torch.meter import count_launch

IMPORT_ERROR: Exception | None = None
try:
    import triton
    from triton import language
except Exception as error:  # A broken installation raises more than ImportError.
    IMPORT_ERROR, language = error, SimpleNamespace(constexpr=None)
tl: Any = language

TRITON = "triton"
"""The name of these kernels in `Kernels.used`."""
_TILE = 4096
"""Elements. With 8 warps a thread holds 16 of each tensor, which leaves registers for several programs on an SM."""


class Kernel:
    def __init__(self, function: Callable[..., None], varying: Sequence[str]) -> None:
        self.jitted = None if IMPORT_ERROR else triton.jit(function, do_not_specialize=list(varying))

    def __call__(
        self,
        grid: tuple[int, ...],
        *arguments: Any,
        passes: Sequence[Tensor | None] | None = None,
        matmul_flops: int = 0,
        **constants: Any,
    ) -> None:
        """The first argument is a tensor. `passes` is for `count_launch`; by default each tensor moves once."""
        if not all(grid):
            return
        if arguments[0].is_meta:
            tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
            count_launch(*(tensors if passes is None else passes), matmul_flops=matmul_flops)
        else:
            assert self.jitted, IMPORT_ERROR
            self.jitted[grid](*arguments, **constants)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, varying)


def inlined(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return function if IMPORT_ERROR else triton.jit(function)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_2(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def tile(width: int, widest: int | None = None) -> dict[str, Any]:
    """The constants of a program that takes ROWS rows by BLOCK columns: whole rows, or `widest` columns at most."""
    block = power_of_2(min(width, widest or width))
    return {"WIDTH": width, "ROWS": max(_TILE // block, 1), "BLOCK": block, "num_warps": 16 if block > _TILE else 8}


def tile_grid(rows: int, constants: dict[str, int]) -> tuple[int, int]:
    """Rows come first, since CUDA's other axes end at 65,535."""
    return ceil_div(rows, constants["ROWS"]), ceil_div(constants["WIDTH"], constants["BLOCK"])


def summing_programs(rows: int, constants: dict[str, int]) -> int:
    """How many programs share the rows when each writes a partial sum of a weight's gradient.

    That needs no atomics, and so is deterministic. With 16 rows or more for each, the partial sums cost little.
    """
    return min(ceil_div(rows, max(constants["ROWS"], 16)), 1024)


def dense_rows(x: Tensor) -> Tensor:
    """`x`, or a copy if its last axis is strided. The kernels take the other axes' strides."""
    return x if x.stride(-1) == 1 else x.contiguous()


@inlined
def indices(number, SIZE: tl.constexpr):
    """Those of a tile along one axis, in int64 so that offsets may pass 2**31."""
    return tl.cast(number, tl.int64) * SIZE + tl.arange(0, SIZE)


@inlined
def load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)
