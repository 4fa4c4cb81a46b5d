"""The values that a run's weights start from: those of an adapter, of the pretrained model, or random ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xsp.nn.model import Model
from xsp.nn.parameter import CheckpointSlice, Parameter, Role


class SliceReader(Protocol):
    """A source of weights that can read a slice of a tensor by name."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, index: tuple[slice, ...], /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class InitialWeights:
    """Reads a weight from the `adapter` if that has it, and else from `pretrained`. The rest is drawn from `seed`."""

    model: Model
    pretrained: SliceReader | None
    adapter: SliceReader | None
    seed: int

    def read(self, parameter: Parameter, part: CheckpointSlice) -> NDArray[Any]:
        """Return a slice of a parameter."""
        if reader := self._reader(part.name, parameter.role):
            return reader.read(part.name, part.slices)
        return parameter.initial.values(self.seed, *part)

    def tensor(self, name: str) -> NDArray[Any]:
        """Return a complete tensor of the base model. A fused tensor consists of several parameters."""
        name = self.model.tied.get(name, name)
        if reader := self._reader(name, Role.BASE):
            return reader.read(name, ())
        full = np.empty(self.model.shapes[name], np.float32)
        for parameter, part in self._parts[name]:
            full[part.slices] = self.read(parameter, part)
        return full

    def _reader(self, name: str, role: Role) -> SliceReader | None:
        in_adapter = role is Role.ADAPTER or (self.adapter and name in self.adapter.shapes)
        is_new = name in self.model.new and not (self.pretrained and name in self.pretrained.shapes)
        return self.adapter if in_adapter else None if is_new else self.pretrained

    @cached_property
    def _parts(self) -> dict[str, list[tuple[Parameter, CheckpointSlice]]]:
        parts: dict[str, list[tuple[Parameter, CheckpointSlice]]] = {}
        for parameter in self.model.parameters.values():
            for part in parameter.unsharded.checkpoint_slices:
                parts.setdefault(part.name, []).append((parameter, part))
        return parts
