"""The export of a run's result to final/: a Hugging Face model, or a PEFT adapter if the run uses LoRA."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import numpy_dtype
from xsp.checkpoint.shards import WEIGHT, CheckpointReader
from xsp.config.schema import Config
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.export import TextFile, exported_config, write_adapter, write_model
from xsp.hub.export_files.files import ExportFiles
from xsp.hub.peft.adapter import PeftAdapter, open_adapter
from xsp.hub.peft.experts import factor_export_places, zero_factors
from xsp.hub.peft.naming import PREFIX, factor_shapes, peft_name, with_expert_wildcard
from xsp.hub.peft.options import options_of
from xsp.hub.source import ModelSource
from xsp.hub.weights.initial import InitialWeights
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.hub.weights.stacks import NamedArrays, Shapes, export_places, stacked
from xsp.io.safetensors import TensorInfo
from xsp.nn.lora.whole_modules import is_inside
from xsp.nn.model import Model
from xsp.run.lora import lora_of
from xsp.run.trainable import build_base, with_trainable


@dataclass(frozen=True)
class BaseModel:
    """The model that a run starts from, together with the run's config."""

    config: Config
    source: ModelSource
    prepared_files: ExportFiles | None = None
    """The files of an export, if they were prepared when the job started."""
    adapter: PeftAdapter | None = None
    """The adapter that `lora.path` names."""

    @property
    def export_files(self) -> ExportFiles:
        return self.prepared_files or ExportFiles.of(self.source, self.model, self.config.model.overrides)

    @property
    def settings(self) -> HFConfig:
        return self.source.settings(self.config.model.overrides)

    @property
    def model(self) -> Model:
        """The model with LoRA or `model.freeze` applied. It is rebuilt at each access."""
        return with_trainable(build_base(self.source, self.config), self.config)

    @property
    def pretrained(self) -> bool:
        return self.config.model.init == "pretrained"

    @property
    def is_overridden(self) -> bool:
        """Whether `model.overrides` gives a model that PEFT would not load. PEFT itself unties a saved LM head."""
        overrides = self.config.model.overrides
        return bool(overrides) and overrides != {"tie_word_embeddings": False}


def write_saved(folder: Path, origin: BaseModel, saved: CheckpointReader) -> None:
    """Export a checkpoint as if the run had ended at that step. One tensor is in memory at a time."""
    model, dtype = origin.model, origin.config.train.dtype
    saved.require(model.trained_shapes)

    def tensor(name: str, shape: tuple[int, ...]) -> tuple[str, NDArray[Any]]:
        keep_fp32 = model.adapted or (name in model.parameters and model.parameters[name].keep_fp32)
        values = saved.read(WEIGHT, name, tuple(slice(0, size) for size in shape))
        with np.errstate(over="ignore"):  # The writer reports a weight that overflows.
            return name, values if keep_fp32 else values.astype(numpy_dtype(dtype), copy=False)

    write_result(folder, origin, (tensor(*named) for named in model.trained_shapes.items()), dtype)


def write_result(folder: Path, origin: BaseModel, tensors: NamedArrays, dtype: str) -> None:
    """Write the model or the adapter from `tensors`, which `Trainer.export` yields."""
    if origin.config.lora.rank:
        _write_adapter(folder, origin, tensors)
    else:
        _write_model(folder, origin, tensors, dtype)


def export_bytes(origin: BaseModel, dtype: str) -> int:
    """Return the size of what `write_result` writes, without the config and the headers of the weights."""
    model, files = origin.model, origin.export_files.aux_files
    total = sum(len(file.text.encode()) if isinstance(file, TextFile) else file.stat().st_size for file in files)
    if origin.config.lora.rank:
        shapes = {**model.trained_shapes, **_zero_shapes(origin, model), **_frozen_in_adapter(origin, model)}
        keys = _adapter_keys(origin, model, shapes)
        return total + sum(4 * math.prod(shape) * len(keys[name]) for name, shape in shapes.items())
    _, frozen, copied, keep_fp32 = _model_contents(origin, model)
    for name, shape in {**model.trained_shapes, **frozen}.items():
        total += math.prod(shape) * (4 if name in keep_fp32 else numpy_dtype(dtype).itemsize)
    return total + sum(tensor.end - tensor.start for tensor in copied.values())


class _ModelContents(NamedTuple):
    """What an exported model has besides the trained tensors, and which tensors stay in float32."""

    stored: PretrainedWeights | None
    frozen: Shapes
    """The frozen tensors that cannot be copied byte for byte."""
    copied: dict[str, TensorInfo]
    keep_fp32: list[str]


def _model_contents(origin: BaseModel, model: Model) -> _ModelContents:
    stored = PretrainedWeights(origin.source, model) if origin.pretrained else None
    frozen, copied = {name: shape for name, shape in model.shapes.items() if name not in model.trained_shapes}, {}
    if stored:
        copied = stored.copyable(frozen) | stored.passthrough
        frozen = {name: shape for name, shape in frozen.items() if name not in copied} | stored.passthrough_fp8
    shapes = model.trained_shapes | frozen
    keep_fp32 = [name for name, parameter in model.parameters.items() if parameter.keep_fp32 and name in shapes]
    return _ModelContents(stored, frozen, copied, keep_fp32)


def _write_model(folder: Path, origin: BaseModel, tensors: NamedArrays, dtype: str) -> None:
    """Write the trained tensors, and after them the frozen ones, which are copied where possible."""
    model, files = origin.model, origin.export_files
    stored, frozen, copied, keep_fp32 = _model_contents(origin, model)
    contents = _with_frozen(origin, model, stored, frozen, tensors, dtype)
    write_model(
        folder,
        exported_config(model, files.config, dtype),
        *contents,
        dtype,
        files.aux_files,
        copied,
        keep_fp32=keep_fp32,
    )


def model_tensors(origin: BaseModel, tensors: NamedArrays, dtype: str) -> NamedArrays:
    """Yield the trained `tensors` and the model's frozen ones, as an export would store them."""
    model = origin.model
    frozen = {name: shape for name, shape in model.shapes.items() if name not in model.trained_shapes}
    stored = PretrainedWeights(origin.source, model) if origin.pretrained and frozen else None
    return _with_frozen(origin, model, stored, frozen, tensors, dtype)[1]


def _with_frozen(
    origin: BaseModel, model: Model, stored: PretrainedWeights | None, frozen: Shapes, tensors: NamedArrays, dtype: str
) -> tuple[Shapes, NamedArrays]:
    initial = InitialWeights(model, stored, None, origin.config.train.seed)
    dtypes = {name: "float32" for name, parameter in model.parameters.items() if parameter.keep_fp32}
    untrained = ((name, initial.tensor(name).astype(numpy_dtype(dtypes.get(name, dtype)))) for name in frozen)
    return stacked(export_places(model), {**model.trained_shapes, **frozen}, chain(tensors, untrained))


def _write_adapter(folder: Path, origin: BaseModel, tensors: NamedArrays) -> None:
    model, base = origin.model, origin.source if origin.pretrained else None
    options = options_of(
        lora_of(origin.config.lora), model, origin.settings.values, base, overridden=origin.is_overridden
    )
    zero_shapes, frozen = _zero_shapes(origin, model), _frozen_in_adapter(origin, model)
    zeros = ((name, np.zeros(shape, np.float32)) for name, shape in zero_shapes.items())
    own_shapes, named = stacked(
        factor_export_places(model, lora_of(origin.config.lora).has_patterns),
        {**model.trained_shapes, **zero_shapes, **frozen},
        chain(tensors, zeros, _initial_tensors(origin, model, frozen)),
    )
    keys = _adapter_keys(origin, model, own_shapes)
    shapes = {key: shape for name, shape in own_shapes.items() for key in keys[name]}
    keyed = ((key, tensor) for name, tensor in named for key in keys[name])
    write_adapter(folder, options, shapes, keyed, origin.export_files.aux_files)


def _adapter_keys(origin: BaseModel, model: Model, names: Collection[str]) -> dict[str, list[str]]:
    """Return each tensor's keys in an adapter's file. PEFT needs a tied weight under both of its names."""
    values, heads = origin.settings.values, model.tables[1:] if model.head.name in model.adapted else ()
    inner = {head: head.replace(".weight", ".base_layer.weight") for head in heads}

    def keys(name: str) -> list[str]:
        if with_expert_wildcard(name) != name:  # PEFT and inference servers expect the checkpoint's name here.
            return [PREFIX + name]
        copies = (copy for copy, own in model.tied.items() if own == name)
        return [PREFIX + peft_name(inner.get(each, each), model, values) for each in (name, *copies)]

    return {name: keys(name) for name in names}


def _zero_shapes(origin: BaseModel, model: Model) -> Shapes:
    return factor_shapes(zero_factors(model), model, origin.config.lora.rank)


def _frozen_in_adapter(origin: BaseModel, model: Model) -> dict[str, tuple[int, ...]]:
    """Return the untrained tensors that PEFT needs in an adapter: resized embeddings, and a saved module's buffers."""
    tables = model.tables if origin.source.is_resized_for(model) else ()
    return {
        name: shape
        for name, shape in model.shapes.items()
        if name not in model.trained_shapes and (name in tables or is_inside(name, model.also_trained))
    }


def _initial_tensors(origin: BaseModel, model: Model, names: Collection[str]) -> NamedArrays:
    """Yield the values that the run started from, in float32."""
    if not names:
        return
    config, adapter = origin.config, origin.adapter
    if config.lora.path and not adapter:
        adapter = open_adapter(
            config.lora.path, build_base(origin.source, config), resized=origin.source.is_resized_for(model)
        )
    stored = PretrainedWeights(origin.source, model) if origin.pretrained else None
    initial = InitialWeights(model, stored, adapter, config.train.seed)
    yield from ((name, initial.tensor(name).astype(np.float32)) for name in names)
