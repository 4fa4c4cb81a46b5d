"""Freezing of a model's parameters, as `model.freeze` asks."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xsp.errors import InputError
from xsp.nn.model import Model
from xsp.nn.parameter import Parameter, Role
from xsp.nn.router import Router


def freeze(model: Model, patterns: Sequence[str]) -> Model:
    """Return a copy of `model` in which the parameters that match any of the `patterns` are not trained.

    A pattern is a glob that matches consecutive, complete parts of a dotted name. So `layers.1` matches everything in
    layer 1, and nothing in layer 10.
    """
    if not patterns:
        return model
    chosen = {name for pattern in patterns for name in _matches(pattern, model)}

    def frozen(parameter: Parameter) -> Parameter:
        names = [stored.name for stored in parameter.unsharded.checkpoint_slices]
        if not (left_out := [name for name in names if name not in chosen]):
            role = Role.FROZEN_BUFFER if parameter.role is Role.BUFFER else parameter.role
            return replace(parameter, requires_grad=False, role=role)
        if len(left_out) < len(names):
            raise InputError(f"model.freeze must match all of a layer's experts or none, but omits {left_out[0]}.")
        return parameter

    result = model.map_parameters(frozen)
    if not result.trainable_count:
        raise InputError("model.freeze matches every parameter, so there is nothing to train.")
    return result


def _matches(pattern: str, model: Model) -> list[str]:
    """Return the names of the stored tensors that `pattern` matches."""
    regex = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
    if names := [name for spelling, name in _spellings(model) if regex.match(f".{spelling}.")]:
        return names
    examples = ", ".join(
        dict.fromkeys(block.parameters[-1].name for block in (model.embedding, *model.layers[:1], model.head))
    )
    raise InputError(
        f"model.freeze: no parameter that xsp trains matches {pattern!r}. A pattern matches complete parts of a name, "
        f"and may use * and [0-9]. This model has names such as {examples}."
    )


def _spellings(model: Model) -> Iterator[tuple[str, str]]:
    """Yield each name that a user may know a tensor by, with the tensor's own name."""
    yield from model.tied.items()
    for name in model.shapes:
        for spelling in model.spellings(name):
            yield spelling, name
    # An expert bias belongs to its router, even if a checkpoint stores it elsewhere.
    for router in (layer for block in model.layers for layer in block.layers() if isinstance(layer, Router)):
        if bias := router.expert_bias:
            yield from ((f"{name}.{bias.name.rpartition('.')[2]}", bias.name) for name in model.spellings(router.name))
