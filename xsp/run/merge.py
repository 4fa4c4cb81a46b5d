"""Merging of a LoRA adapter into the base model's weights, in NumPy and one tensor at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.config.schema import Config, LoraConfig
from xsp.errors import XspError
from xsp.hub.export import exported_config, write_model
from xsp.hub.export_files.files import ExportFiles
from xsp.hub.peft.adapter import PeftAdapter
from xsp.hub.source import ModelSource
from xsp.hub.weights.initial import InitialWeights
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.hub.weights.stacks import NamedArrays, Shapes, export_places, stacked
from xsp.io.atomic import creating
from xsp.io.safetensors import DTYPES, FP8
from xsp.nn.model import Model
from xsp.run.lora import resolve_lora
from xsp.run.trainable import build_base

_CHUNK_ELEMENTS = 4 << 20
_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}


def merge(config: Config, source: ModelSource, final: Path, folder: Path) -> None:
    """Merge the adapter in `final` into the base model `source`, and write the result to `folder`."""
    merged = _Merge(config, source, final)
    model, stored, shapes, copied, dtype = merged.model, merged.stored, merged.shapes, {}, str(config.train.dtype)
    if stored:
        copied = stored.copyable(name for name in shapes if name not in merged.changed) | stored.passthrough
        shapes = {name: shape for name, shape in shapes.items() if name not in copied} | stored.passthrough_fp8
        dtype = _stored_dtype(stored, model, shapes)
    files = ExportFiles.of(source, model, config.model.overrides)
    values = exported_config(model, _untied(files.config) if merged.untied else files.config, dtype)
    keep_fp32 = merged.keep_fp32 & shapes.keys()
    write_model(folder, values, *merged.contents(shapes, dtype), dtype, files.aux_files, copied, creating, keep_fp32)


def merged_tensors(config: Config, source: ModelSource, final: Path) -> NamedArrays:
    """Yield the text model's tensors in `train.dtype`, with the adapter in `final` merged."""
    merged = _Merge(config, source, final)
    return merged.contents(merged.shapes, config.train.dtype)[1]


class _Merge:
    """A base model and an adapter."""

    def __init__(self, config: Config, source: ModelSource, final: Path) -> None:
        model = self.model = build_base(source, config)
        _, adapter = resolve_lora(LoraConfig(path=str(final)), model, resized=source.is_resized_for(model))
        assert adapter is not None
        adapted = {name for name in (*model.shapes, *model.tied) if adapter.update_of(name.removesuffix(".weight"))}
        self.changed = adapted | adapter.shapes.keys()
        # An LM head with a merged adapter no longer equals the embedding that it was tied to.
        self.untied = {name: model.shapes[table] for name, table in model.tied.items() if name in self.changed}
        self.shapes = model.shapes | self.untied
        self.stored = PretrainedWeights(source, model) if config.model.init == "pretrained" else None
        self.keep_fp32 = {name for name, parameter in model.parameters.items() if parameter.keep_fp32}
        self._adapter, self._initial = adapter, InitialWeights(model, self.stored, adapter, config.train.seed)

    def contents(self, shapes: Shapes, dtype: str) -> tuple[Shapes, NamedArrays]:
        """Return the tensors `shapes` as a checkpoint stores them."""
        return stacked(export_places(self.model), shapes, ((name, self._tensor(name, dtype)) for name in shapes))

    def _tensor(self, name: str, dtype: str) -> NDArray[Any]:
        with np.errstate(over="ignore"):  # The writer reports a weight that overflows.
            weight = self._initial.tensor(name).astype(
                _DTYPES["float32" if name in self.keep_fp32 else dtype], copy=False
            )
        if self._adapter.update_of(module := name.removesuffix(".weight")):
            _add_update(weight, self._adapter, module)
        return weight


def _stored_dtype(stored: PretrainedWeights, model: Model, names: Iterable[str]) -> str:
    """Return the dtype that the named tensors are stored in, or float32 if they differ.

    An FP8 tensor counts as having the embedding's dtype, because quantization does not change the embedding.
    """
    embedding = stored.tensors[model.embedding.parameters[0].name].dtype
    buffers = {name for name, parameter in model.parameters.items() if parameter.keep_fp32}
    codes = {stored.tensors[model.tied.get(name, name)].dtype for name in names if name not in {*buffers, *model.new}}
    codes = {embedding if code == FP8 else code for code in codes}
    return DTYPES.get(codes.pop(), DTYPES["BF16"]).name if len(codes) == 1 else "float32"


def _add_update(weight: NDArray[Any], adapter: PeftAdapter, module: str) -> None:
    """Add the module's LoRA update to `weight` in place, in chunks of rows to limit memory.

    As in PEFT, the sum is computed in float32 and rounded once.
    """
    update = adapter.update_of(module)
    assert update is not None
    lora_a, lora_b = (adapter.read(name).astype(np.float32) for name in update[:2])
    scale, rows = update[2], max(1, _CHUNK_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), rows):
        chunk = weight[start : start + rows]
        with np.errstate(over="ignore", invalid="ignore"):
            chunk[:] = chunk.astype(np.float32) + lora_b[start : start + rows] @ lora_a * scale
        if not np.isfinite(chunk).all():
            raise XspError(f"The merged {module}.weight is not finite in {weight.dtype}, so nothing was written.")


def _untied(config: Mapping[str, Any]) -> dict[str, Any]:
    nested = {"text_config": _untied(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    return {**config, **nested, "tie_word_embeddings": False}
