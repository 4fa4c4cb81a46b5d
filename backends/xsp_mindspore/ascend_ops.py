"""The primitives that CANN does in one operator, or in place."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint
from mindspore.ops.auto_generate import gen_ops_prim as primitives
from numpy.typing import NDArray

from xsp.api.ops import Tensor, numpy_dtype
from xsp_ascend.ops import CannOps
from xsp_mindspore.ops import MindSporeOps

_INT32_ROWS = 2**31
_MOST_PINNED = 2**28
"""Bytes. Pinned memory stays in MindSpore's pool, and what is larger is weights, which are loaded once."""


@lru_cache(maxsize=256)
def primitive(name: str, **settings: Any) -> Any:
    """Making one takes longer than calling it."""
    return getattr(primitives, name)(**settings)


class AscendOps(CannOps, MindSporeOps):
    """Writes go to a tensor's `data`. Otherwise the graphs that saved it, or any view of it, would refuse to run."""

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return self.adopt(np.array(array, order="C"))

    def adopt(self, array: NDArray[Any]) -> Tensor:
        """Through pinned memory, since the host waits for the stream to finish a copy from any other."""
        if not array.size or array.dtype == numpy_dtype("bfloat16"):
            return super().from_numpy(array)  # It gives zeros, or uploads float32 and casts that.
        x = ms.Tensor.from_numpy(array)
        if array.nbytes > _MOST_PINNED:
            return self.copy(x)
        pinned = mint.empty(x.shape, dtype=x.dtype, device="CPU", pin_memory=True)
        primitive("InplaceCopy")(pinned, x)
        # MindSpore holds the source until the copy has ended.
        return primitive("InplaceCopy")(self.empty(x.shape, self.dtype(x)), pinned, non_blocking=True)

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        kind = ms.bool_ if dtype == "bool" else getattr(ms, dtype)
        return mint.empty(tuple(map(int, shape)), dtype=kind, device="Ascend")

    def copy(self, x: Tensor) -> Tensor:
        return mint.clone(x) if x.is_contiguous() else x.contiguous()

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
        """One node of the graph. The gradient of each `narrow` would be as large as `x`."""
        parts = partial(super().split, sizes=sizes, axis=axis)
        if len(sizes) < 2 or not self.needs_grad(x):
            return parts(x)
        return list(self.custom_vjp(lambda x: (parts(x), []), lambda _, grads: [self.concat(grads, axis)], x))

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return mint.index_select(x, 0, index) if index.size else self.narrow(x, 0, range(0))

    def index_add(self, total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        if rows.size:
            # MindSpore documents an int32 index alone.
            total.index_add_(0, self.cast(index, "int32") if total.shape[0] <= _INT32_ROWS else index, rows)
        return total

    def accumulate(self, total: Tensor, x: Tensor) -> Tensor:
        self.add_into(total, x)
        return total

    def sum_squares(self, x: Tensor) -> Tensor:
        if not x.size:
            return self.zeros([], "float32")
        norm = primitive("LinalgVectorNorm")(x, 2.0, dtype=ms.float32)
        return norm * norm

    def max(self, x: Tensor, axis: int, *, keep: bool = False) -> Tensor:
        # `mint.max` finds the places too.
        return mint.amax(x, axis, keep) if x.size else super().max(x, axis, keep=keep)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        if target.size:
            primitive("InplaceCopy")(target.data, source.data)

    def add_into(self, target: Tensor, source: Tensor) -> None:
        """CANN adds 16-bit numbers to float32 ones without a cast."""
        if target.size:
            primitive("InplaceAddExt")(target.data, source.data)

    def write_product(self, target: Tensor, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> None:
        """MindSpore's matmul takes no output. With a `beta` of 0, CANN's addmm is a matmul and never reads it."""
        factors = (self.permute(x.data, [1, 0]) if swap else x.data for x, swap in ((a, transpose_a), (b, transpose_b)))
        primitive("InplaceAddmm")(target.data, *factors, beta=0, alpha=1)

    def clear(self, target: Tensor) -> None:
        if target.size:
            primitive("InplaceZero")(target.data)
