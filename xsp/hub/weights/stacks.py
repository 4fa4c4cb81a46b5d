"""Checkpoints that stack all experts of a layer in one tensor: reading single experts, and stacking them again.

xsp names each expert's matrices separately, whatever the checkpoint does.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.hub.weights import fp8, mxfp4
from xsp.hub.weights.reader import read_part
from xsp.io.safetensors import BYTES, DTYPES, FP8, TensorInfo
from xsp.nn.experts import Experts, Stacking, experts_of
from xsp.nn.model import Model
from xsp.nn.parameter import EXPERT_WILDCARD, Parameter

Shapes = Mapping[str, tuple[int, ...]]
NamedArrays = Iterable[tuple[str, NDArray[Any]]]


class Place(NamedTuple):
    """The position of a tensor in a larger tensor `stack`, which has the given `shape`."""

    stack: str
    shape: tuple[int, ...]
    position: tuple[int | slice, ...]
    transposed: bool = False


@dataclass(frozen=True)
class ExpertView:
    """One projection of one expert: the given `outputs` of `stored`, which is that expert's part of a stack."""

    stored: TensorInfo
    outputs: range
    inputs: tuple[int, ...]
    """The number of inputs, or nothing for a bias."""
    transposed: bool
    scales: TensorInfo | None
    block: fp8.BlockShape | None

    @property
    def info(self) -> TensorInfo:
        """The shape and dtype for checks. A quantized stack counts as bfloat16, which its model is published in."""
        return replace(
            self.stored, shape=(len(self.outputs), *self.inputs), dtype="BF16" if self.scales else self.stored.dtype
        )

    def read(self, index: tuple[slice, ...]) -> NDArray[Any]:
        first, second = (*index, slice(None), slice(None))[:2]
        outputs, codes = self.outputs[first], partial(read_part, self.stored)
        rows = slice(outputs.start, outputs.stop, outputs.step)
        if self.scales and self.stored.dtype == BYTES:
            return mxfp4.dequantize(codes, partial(read_part, self.scales), rows, range(self.inputs[0])[second])
        index = (second, rows) if self.transposed else (rows, second)[: len(self.stored.shape)]
        if self.scales and self.block:
            values = fp8.dequantize(codes, partial(read_part, self.scales), self.stored.shape, self.block, index)
        else:
            values = codes(index)
        return np.ascontiguousarray(values.T) if self.transposed else values


def outputs_of(experts: Experts, position: int, parts: int, size: int) -> slice:
    """Return the outputs of a stack that belong to the projection at `position`, out of `parts` with `size` each."""
    if experts.stacking and experts.stacking.interleaved:
        return slice(position, parts * size, parts)
    return slice(position * size, (position + 1) * size)


def _stacks(model: Model) -> Iterator[tuple[Experts, str, list[Parameter], bool]]:
    """Yield each stack's layer, its name, its parameters, and whether the family transposes it."""
    for experts in experts_of(model):
        for label, parameters in experts.stacks.items():
            yield experts, f"{experts.name}.{label}", parameters, label in (experts.stacking or Stacking()).transposed


def take_views(
    tensors: dict[str, TensorInfo], model: Model, block: fp8.BlockShape | None, origin: str
) -> dict[str, ExpertView]:
    """Remove the model's stacks and their scales from `tensors`, and return views of the single experts' tensors."""
    views = {}
    for experts, name, parameters, transposed in _stacks(model):
        _, size, *inputs = parameters[0].shape
        shape = (experts.count, size * len(parameters), *inputs)
        if stack := tensors.pop(f"{name}_blocks", None):
            scales, transposed = tensors.pop(f"{name}_scales", None), False
            _check_mxfp4(name, stack, scales, shape, origin)
        elif stack := tensors.pop(name, None):
            scales = tensors.pop(fp8.scale_name(name), None) if stack.dtype == FP8 else None
            # transformers can also save a transposed stack as it holds it in memory, which the shape then shows.
            transposed &= stack.shape != shape or bool(experts.stacking and experts.stacking.interleaved)
            _check_stack(name, stack, scales, _transposed(shape) if transposed else shape, block, origin)
        else:
            continue
        for expert in range(experts.count):
            for position, parameter in enumerate(parameters):
                outputs = range(shape[1])[outputs_of(experts, position, len(parameters), size)]
                views[parameter.name.replace(EXPERT_WILDCARD, str(expert))] = ExpertView(
                    _row(stack, expert), outputs, tuple(inputs), transposed, scales and _row(scales, expert), block
                )
    return views


def byte_range(view: ExpertView) -> TensorInfo | None:
    """Return the location of a view that is stored contiguously and unquantized."""
    if view.scales or view.transposed or view.outputs.step != 1:
        return None
    row = math.prod(view.inputs) * DTYPES[view.stored.dtype].itemsize
    start = view.stored.start + view.outputs.start * row
    return replace(view.info, start=start, end=start + len(view.outputs) * row)


def _row(stack: TensorInfo, expert: int) -> TensorInfo:
    size = (stack.end - stack.start) // stack.shape[0]
    return replace(
        stack, shape=stack.shape[1:], start=stack.start + expert * size, end=stack.start + (expert + 1) * size
    )


def _transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], *reversed(shape[1:])


def _check_stack(
    name: str,
    stack: TensorInfo,
    scales: TensorInfo | None,
    shape: tuple[int, ...],
    block: fp8.BlockShape | None,
    origin: str,
) -> None:
    if stack.shape != shape or stack.dtype not in (*DTYPES, FP8):
        raise InputError(
            f"{origin} stacks its experts in {name}, which is {stack.dtype} {list(stack.shape)}. The config needs "
            f"{list(shape)} in {', '.join(DTYPES)} or {FP8}."
        )
    if stack.dtype == FP8:
        found = {name: stack} | ({fp8.scale_name(name): scales} if scales else {})
        if problem := fp8.scale_problem(name, found, block, stacked=True):
            raise InputError(f"{origin}: {problem}.")


def _check_mxfp4(name: str, blocks: TensorInfo, scales: TensorInfo | None, shape: tuple[int, ...], origin: str) -> None:
    groups = (*shape[:2], shape[-1] // mxfp4.GROUP)
    for label, tensor, wanted in (("blocks", blocks, (*groups, mxfp4.GROUP // 2)), ("scales", scales, groups)):
        if not tensor or (tensor.dtype, tensor.shape) != (BYTES, wanted) or shape[-1] % mxfp4.GROUP:
            found = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "missing"
            raise InputError(
                f"{origin}: {name}_{label} is {found}. For experts of shape {list(shape)}, MXFP4 needs {BYTES} "
                f"{list(wanted)}."
            )


def export_places(model: Model) -> dict[str, Place]:
    """Return the place of each expert's tensor in an export, if the family stacks its experts."""
    places = {}
    for experts, name, parameters, transposed in _stacks(model):
        _, size, *inputs = parameters[0].shape
        shape = (experts.count, size * len(parameters), *inputs)
        for position, parameter in enumerate(parameters if experts.stacking else ()):
            outputs = (*[slice(None)] * transposed, outputs_of(experts, position, len(parameters), size))
            for expert in range(experts.count):
                places[parameter.name.replace(EXPERT_WILDCARD, str(expert))] = Place(
                    name, _transposed(shape) if transposed else shape, (expert, *outputs), transposed
                )
    return places


def stacked(places: Mapping[str, Place], shapes: Shapes, tensors: NamedArrays) -> tuple[Shapes, NamedArrays]:
    """Replace the tensors that have a place by their stacks. A stack stays in memory until its last part arrives."""
    last_parts = set({places[name].stack: name for name in shapes if name in places}.values())
    kept = (name for name in shapes if name in last_parts or name not in places)
    new_shapes = dict(places[name][:2] if name in places else (name, shapes[name]) for name in kept)

    def assemble() -> Iterator[tuple[str, NDArray[Any]]]:
        pending: dict[str, NDArray[Any]] = {}
        for name, tensor in tensors:
            if not (place := places.get(name)):
                yield name, tensor
            else:
                if place.stack not in pending:
                    pending[place.stack] = np.empty(place.shape, tensor.dtype)
                pending[place.stack][place.position] = tensor.T if place.transposed else tensor
                if name in last_parts:
                    yield place.stack, pending.pop(place.stack)
            del tensor  # Free it before the next one is computed.

    return new_shapes, assemble()
