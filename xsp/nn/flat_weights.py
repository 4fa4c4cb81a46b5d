"""Weights that are views of flat buffers. Their gradients are written directly into main_grad, as in Megatron.

Autograd never sees such a weight. The graph instead has one empty leaf tensor, called the anchor. Every node that
writes a weight's gradient lists the anchor as an input, so that the framework does not prune the node.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from xsp.api.ops import Ops, Tensor, Tensors
from xsp.nn.parameter import Parameter, Weights


class FlatBuffer(Protocol):
    """One flat buffer of weights, with a buffer for their gradients."""

    def values(self, elements: range) -> Tensor:
        """Return a view of these elements of the weights."""

    def main_grad(self, elements: range) -> tuple[Tensor, bool]:
        """Return the gradient buffer of these elements, and whether to add to it. The caller must write it."""


class Slot(NamedTuple):
    """The position of a weight in a flat buffer, or of several weights that are stacked along their first axis."""

    flat: FlatBuffer
    start: int
    shape: tuple[int, ...]
    requires_grad: bool
    outputs: range | None = None
    """If set, the weight is only this range of the second axis, such as the gate half of experts' gate_up_proj."""

    @property
    def elements(self) -> range:
        return range(self.start, self.start + math.prod(self.shape))

    def view(self, ops: Ops, elements: Tensor) -> Tensor:
        """Return the weight as a view of a flat tensor that holds the slot's `elements`."""
        full = ops.reshape(elements, self.shape)
        return full if self.outputs is None else ops.narrow(full, 1, self.outputs)


Write = Callable[[Tensor, bool, range], None]
"""`write(target, add, rows)` writes the gradient of some rows of a matrix to `target`, or adds it if `add` is set."""


@dataclass(frozen=True, eq=False)
class FlatWeights(Mapping[str, Tensor]):
    """The `Weights` that the trainer passes to a block. A layer can use them as ordinary differentiable tensors."""

    ops: Ops
    slots: Mapping[str, Slot]
    anchor: Tensor | None = None
    deferred: list[Callable[[], None]] | None = None
    """If set, backward appends the writes of the weight gradients here, and does not run them."""

    def __getitem__(self, name: str) -> Tensor:
        matrix = _FlatMatrix(self, [self.slots[name]])
        if not matrix.inputs:
            return matrix.values()
        return self.ops.custom_vjp(
            lambda _: ([matrix.values()], []), lambda _, grads: matrix.write_gradient(grads[0]), *matrix.inputs
        )[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)


def leaves_of(weights: Weights, parameters: Sequence[Parameter]) -> tuple[Tensors, Callable[..., Weights]]:
    """Prepare the `parameters` for a nested `vjp`.

    Return the tensors to differentiate, and a function that builds `Weights` from replacements for those tensors.
    Their gradients are never deferred, since that would keep the activations of every nested pass.
    """
    if isinstance(weights, FlatWeights):
        anchors = [] if weights.anchor is None else [weights.anchor]
        return anchors, lambda anchor=None: replace(weights, anchor=anchor, deferred=None)
    names = [parameter.name for parameter in parameters if parameter.requires_grad]
    return [weights[name] for name in names], lambda *tensors: {**weights, **dict(zip(names, tensors, strict=True))}


def narrowed(ops: Ops, weights: Weights, parameters: Sequence[Parameter], rows: range) -> Weights:
    """Return `Weights` in which each of the `parameters` is only these `rows` of its first axis."""
    if not isinstance(weights, FlatWeights):
        return {parameter.name: ops.narrow(weights[parameter.name], 0, rows) for parameter in parameters}

    def part(slot: Slot) -> Slot:
        rest = slot.shape[1:]
        return slot._replace(start=slot.start + rows.start * math.prod(rest), shape=(len(rows), *rest))

    return replace(weights, slots={parameter.name: part(weights.slots[parameter.name]) for parameter in parameters})


class Matrix:
    """Weights stacked along their first axis, so that a `custom_vjp` can multiply by all of them in one matmul."""

    direct = False
    """Whether the gradient is written directly into a flat buffer, instead of being returned to autograd."""

    def __init__(self, ops: Ops, tensors: Tensors) -> None:
        self.ops, self._tensors = ops, tensors
        self.inputs: Tensors = tensors if any(map(ops.needs_grad, tensors)) else []
        """The tensors that the autograd node must list as inputs. The list is empty if no gradient is needed."""

    @staticmethod
    def of(ops: Ops, weights: Weights, parameters: Sequence[Parameter]) -> "Matrix":
        if isinstance(weights, FlatWeights):
            return _FlatMatrix(weights, [weights.slots[parameter.name] for parameter in parameters])
        return Matrix(ops, [weights[parameter.name] for parameter in parameters])

    @staticmethod
    def packed(ops: Ops, weights: Weights, parameters: Sequence[Parameter]) -> "Matrix":
        """Return experts' weights, concatenated along their outputs.

        `parameters` must be either a single parameter, or all parameters with the same `packed_as`.
        """
        if isinstance(weights, FlatWeights):
            return _FlatMatrix(weights, [weights.slots[parameters[0].name]._replace(outputs=None)])
        return Matrix(ops, [ops.concat([weights[parameter.name] for parameter in parameters], 1)])

    def values(self) -> Tensor:
        """Return the stacked weights, as a view if they are adjacent in memory and otherwise as a copy.

        Call this again in backward instead of saving the result, because resharding cannot free a saved copy.
        """
        return self.ops.concat(self._tensors)

    def gradients(self, write: Write) -> Tensors:
        """Call `write` to produce the gradient if it is needed, and return autograd's gradients for `inputs`."""
        grads, first = [self.ops.empty(x.shape, self.ops.dtype(x)) for x in self.inputs], 0
        for grad in grads:
            write(grad, False, range(first, first := first + grad.shape[0]))
        return grads

    def write_gradient(self, grad: Tensor) -> Tensors:
        """Like `gradients`, for a gradient that has already been computed."""
        ops = self.ops
        return self.gradients(
            lambda out, add, rows: (ops.add_into if add else ops.copy_into)(out, ops.narrow(grad, 0, rows))
        )

    def linear_gradient(self, dy_TO: Tensor, x_TC: Tensor, alpha: float = 1.0) -> Tensors:
        """Like `gradients`, for the weight gradient of `y = alpha * linear(x, matrix)`."""
        ops = self.ops
        return self.gradients(
            lambda out, add, rows: ops.matmul_into(
                out, ops.narrow(dy_TO, 1, rows), x_TC, transpose_a=True, alpha=alpha, add=add
            )
        )


class _FlatMatrix(Matrix):
    """A `Matrix` of weights in flat buffers. Adjacent slots are merged into one view."""

    direct = True

    def __init__(self, weights: FlatWeights, slots: Sequence[Slot]) -> None:
        self.ops, self._slots, self._deferred = weights.ops, list(slots[:1]), weights.deferred
        for slot in slots[1:]:
            last = self._slots[-1]
            if slot.flat is last.flat and slot.start == last.elements.stop:
                self._slots[-1] = last._replace(shape=(last.shape[0] + slot.shape[0], *slot.shape[1:]))
            else:
                self._slots.append(slot)
        trainable = any(slot.requires_grad for slot in slots)
        needs_wgrad = trainable and weights.anchor is not None and self.ops.needs_grad(weights.anchor)
        self.inputs = [weights.anchor] if needs_wgrad else []

    def values(self) -> Tensor:
        return self.ops.concat([slot.view(self.ops, slot.flat.values(slot.elements)) for slot in self._slots])

    def gradients(self, write: Write) -> Tensors:
        if self.inputs and self._deferred is not None:
            self._deferred.append(partial(self._write, write))
        elif self.inputs:
            self._write(write)
        return [self.ops.empty([0], "float32") for _ in self.inputs]

    def _write(self, write: Write) -> None:
        first = 0
        for slot in self._slots:
            rows = range(first, first := first + slot.shape[0])
            if not slot.requires_grad:
                continue
            target, add = slot.flat.main_grad(slot.elements)
            if slot.outputs is not None and not add:  # The slot's other outputs now count as written too.
                self.ops.clear(target)
            write(slot.view(self.ops, target), add, rows)
