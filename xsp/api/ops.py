"""The tensor primitives that a backend supplies.

Tensors are the framework's own. Shared code may read `x.shape` and use `+ - * /` and unary `-`, with broadcasting,
between tensors of one dtype and with Python floats. Everything else goes through `Ops`. Any axis may be empty.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor = Any
Tensors = Sequence[Tensor]
Pullback = Callable[[Tensors], Tensors]
"""Takes a gradient for each output and gives one for each input. It can be called once."""

FLOATS = ("float32", "bfloat16", "float16")


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type of one of xsp's dtypes: float32, bfloat16, float16, int32 or int64."""
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Ops(ABC):
    """Every op is differentiable by the framework's autograd unless it says otherwise."""

    holds_values = True
    """False on a device of shapes alone."""
    launch_bound = False
    """True on an accelerator, where portable kernels spend memory and FLOPs to launch fewer operators."""

    # Making and reading tensors.

    @abstractmethod
    def is_tensor(self, x: object) -> bool: ...

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        """A copy on the device, of the same dtype."""

    def adopt(self, array: NDArray[Any]) -> Tensor:
        """`from_numpy` of a contiguous array that the caller gives up, so that the tensor may share its memory."""
        return self.from_numpy(array)

    @abstractmethod
    def to_numpy(self, x: Tensor) -> NDArray[Any]:
        """The values on the host, to be read only. This waits for the device."""

    def report(self, x: Tensor) -> NDArray[Any]:
        """`to_numpy` for the few values that a step must read, such as its loss. Meta tensors give zeros."""
        return self.to_numpy(x) if self.holds_values else np.zeros(tuple(x.shape), numpy_dtype(self.dtype(x)))

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        """A contiguous tensor whose values are yet to be written."""
        return self.zeros(shape, dtype)

    @abstractmethod
    def dtype(self, x: Tensor) -> str: ...

    @abstractmethod
    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    # Shapes. Layers reshape through `Axes`, which checks the sizes first.

    @abstractmethod
    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def narrow(self, x: Tensor, axis: int, part: range) -> Tensor: ...

    @abstractmethod
    def concat(self, parts: Tensors, axis: int = 0) -> Tensor:
        """Of one part, that part itself."""

    @abstractmethod
    def contiguous(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def copy(self, x: Tensor) -> Tensor:
        """Contiguous, and sharing no storage with `x`."""

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
        stops = np.cumsum(sizes).tolist()
        return [self.narrow(x, axis, range(stop - size, stop)) for size, stop in zip(sizes, stops, strict=True)]

    def pad(self, x: Tensor, axis: int, size: int) -> Tensor:
        """`x` with zeros after it along `axis`, up to `size`."""
        shape = list(x.shape)
        shape[axis] = size - shape[axis]
        return self.concat([x, self.zeros(shape, self.dtype(x))], axis) if shape[axis] else x

    # Indexing along the first axis, by a flat int64 tensor.

    @abstractmethod
    def take(self, x: Tensor, index: Tensor) -> Tensor: ...

    @abstractmethod
    def index_add(self, total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        """`total` with each of `rows` added at its index. Not differentiable, and it may overwrite `total`."""

    # Arithmetic.

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        """Of two matrices, or of two equally long stacks of them. A transpose swaps the last two axes first."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x` is [tokens, in] and `weight` is [out, in]."""
        y = self.matmul(x, weight, transpose_b=True)
        return y if bias is None else y + bias

    def accumulate(self, total: Tensor, x: Tensor) -> Tensor:
        """`total + x` in the dtype of `total`. Not differentiable, and it may overwrite `total`."""
        return total + self.cast(x, self.dtype(total))

    def accumulate_product(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`accumulate` of the product of two matrices, with `a` transposed: a weight's gradient from more tokens."""
        self.matmul_into(total, a, b, transpose_a=True, add=True)
        return total

    def sum_squares(self, x: Tensor) -> Tensor:
        """Of a flat tensor, as a float32 scalar. Not differentiable."""
        wide = self.cast(x, "float32")
        return self.sum(wide * wide, 0)

    def sum_rows(self, x: Tensor) -> Tensor:
        """The sum over a short first axis, added and given in float32. Not differentiable."""
        return self.sum(self.cast(x, "float32"), 0)

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        """`x` times a float32 scalar that is not rounded first, in the dtype of `x`."""
        return self.cast(self.cast(x, "float32") * factor, self.dtype(x))

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def log(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sqrt(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def rsqrt(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        """Where either is NaN the result may be the other."""

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Along the last axis, of finite values."""

    @abstractmethod
    def sum(self, x: Tensor, axis: int, *, keep: bool = False) -> Tensor:
        """Accurate however long the axis. With `keep` the axis stays, with size 1."""

    @abstractmethod
    def max(self, x: Tensor, axis: int, *, keep: bool = False) -> Tensor:
        """Along an axis that is not empty. It may pass over NaN."""

    # Writing in place. None is differentiable. A target may be any view that `narrow`, `split` or `reshape` of a
    # contiguous tensor gave, and the source is cast to its dtype.

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        """The source broadcasts. A graph that saved the target finds the new values, as ZeRO-3 needs."""
        target[...] = self.cast(source, self.dtype(target))

    def add_into(self, target: Tensor, source: Tensor) -> None:
        self.copy_into(target, target + self.cast(source, self.dtype(target)))

    def clear(self, target: Tensor) -> None:
        """Fill it with zeros."""
        self.copy_into(target, self.zeros(target.shape, self.dtype(target)))

    def matmul_into(
        self,
        target: Tensor,
        a: Tensor,
        b: Tensor,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
        add: bool = False,
    ) -> None:
        """Write `alpha` x the `matmul` of two matrices, or `add` it. The target is float32 or of their dtype."""
        product = self.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
        if alpha != 1:
            product = self.cast(product, "float32") * alpha
        (self.add_into if add else self.copy_into)(target, product)

    # Autograd.

    @abstractmethod
    def vjp(self, function: Callable[..., Tensors], inputs: Tensors) -> tuple[Tensors, Pullback]:
        """Run `function(*inputs)` in a graph of its own, and give its outputs, cut from that graph.

        Pullbacks can be called in any order. An input that no output depends on gets zeros.
        """

    @abstractmethod
    def custom_vjp(
        self,
        forward: Callable[..., tuple[Tensors, Tensors]],
        backward: Callable[[Tensors, Tensors], Tensors],
        *inputs: Tensor,
    ) -> Tensors:
        """One node of the framework's graph, with a gradient of the caller's own.

        `forward(*inputs)` gives the outputs and the tensors to save. `backward(saved, output_gradients)` gives a
        gradient for each input, or None where `needs_grad` was false.
        """

    @abstractmethod
    def needs_grad(self, x: Tensor) -> bool:
        """Whether a graph is being recorded that `x` is part of."""

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...
