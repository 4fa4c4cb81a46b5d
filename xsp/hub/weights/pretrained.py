"""Pretrained weights under the model's own tensor names, with stacked MoE experts split into single matrices."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.hub.source import ModelSource
from xsp.hub.weights.fp8 import scale_name
from xsp.hub.weights.reader import WeightReader
from xsp.hub.weights.stacks import byte_range, export_places, take_views
from xsp.io.safetensors import FP8, TensorInfo
from xsp.nn.model import Model


class PretrainedWeights(WeightReader):
    """A checkpoint's tensors under the model's own names. The constructor checks that they match the model."""

    def __init__(self, source: ModelSource, model: Model) -> None:
        super().__init__(source.fetch_weights().weight_files, source.name, source.fp8_block)
        self.tensors: dict[str, TensorInfo] = {}
        for name, tensor in self._stored.items():
            self._add(model.own_name(name), tensor)
        self._model, self._views = model, {}
        for name, view in take_views(self.tensors, model, self._block, source.name).items():
            self._add(name, (plain := byte_range(view)) or view.info)
            if not plain:
                self._views[name] = view
        embedding, head = model.tables[0], model.tables[-1]
        if head in model.shapes and source.ties_embeddings(model) and embedding in self.tensors:
            self.tensors.setdefault(head, self.tensors[embedding])  # An override unties them.
        self._stored, self.shapes = self.tensors, {name: tensor.shape for name, tensor in self.tensors.items()}
        for name in model.tables if source.is_resized_for(model) else ():
            if self.shapes.get(name) == (source.vocabulary, model.width):
                self.resize(name, model.vocabulary)
        self.quantized = {name for name, tensor in self.tensors.items() if tensor.dtype == FP8 and self._block}
        scales = set(map(scale_name, self.quantized))
        passing = [name for name in self.tensors if model.is_passthrough(name) and name not in scales]
        self.passthrough = {name: self.tensors[name] for name in passing if name not in self.quantized}
        """The untrained tensors that an export copies unchanged."""
        self.passthrough_fp8 = {name: self.shapes[name] for name in passing if name in self.quantized}
        """The shapes of the untrained FP8 tensors. An export has no scales, so it dequantizes them."""
        wanted = {name: shape for name, shape in model.shapes.items() if name in self.tensors or name not in model.new}
        self.check(wanted | self.passthrough_fp8, lambda name: model.is_ignored(name) or name in self.passthrough)

    def copyable(self, names: Iterable[str]) -> dict[str, TensorInfo]:
        """Return the named tensors whose bytes an export can copy: all but quantized, resized and stacked ones."""
        rewritten = {*self.quantized, *self._views, *export_places(self._model)}
        plain = (name for name in names if name in self.tensors and name not in rewritten)
        return {name: self.tensors[name] for name in plain if self.tensors[name].shape == self.shapes[name]}

    def _add(self, name: str, tensor: TensorInfo) -> None:
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise InputError(f"{self._origin} holds {name} twice, under two names.")

    def _decode(self, name: str, index: tuple[slice, ...]) -> NDArray[Any]:
        return self._views[name].read(index) if name in self._views else super()._decode(name, index)
