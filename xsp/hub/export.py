"""Writing of a Hugging Face model or a PEFT adapter as safetensors, with one tensor in memory at a time."""

import json
import logging
import math
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.errors import InputError, ShapeError, XspError
from xsp.hub.finite import NonFiniteError, is_finite
from xsp.hub.peft.naming import CONFIG_FILE, WEIGHTS_FILE
from xsp.hub.weights.stacks import NamedArrays, Shapes
from xsp.io import progress
from xsp.io.atomic import Publisher, replacing
from xsp.io.safetensors import DTYPES, INDEX_FILE, SINGLE_FILE, TensorInfo, make_header
from xsp.io.text import copy_as_utf8
from xsp.nn.model import Model

_MAX_FILE_BYTES = 4_000_000_000

_CODES = {dtype.name: code for code, dtype in DTYPES.items()}
_COPY_BYTES = 16 << 20

# These keys describe the base model's files, and would be wrong for the exported files.
_STALE_KEYS = ("_name_or_path", "quantization_config", "transformers_weights")


class TextFile(NamedTuple):
    """A file that an export writes with this content, instead of copying it from the base model."""

    name: str
    text: str


AuxFiles = Sequence[Path | TextFile]


class _Slot(NamedTuple):
    """The dtype, shape and size that a tensor has in an output file."""

    code: str
    shape: tuple[int, ...]
    itemsize: int
    original: TensorInfo | None = None
    """The stored tensor whose bytes are copied, if there is one."""

    @classmethod
    def for_copy(cls, tensor: TensorInfo) -> "_Slot":
        """Return the slot for a byte-for-byte copy. The tensor may have a dtype that xsp cannot read."""
        return cls(tensor.dtype, tensor.shape, (tensor.end - tensor.start) // (math.prod(tensor.shape) or 1), tensor)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize


def write_model(
    folder: Path,
    config: Mapping[str, Any],
    shapes: Shapes,
    tensors: NamedArrays,
    dtype: str,
    aux_files: AuxFiles,
    copied: Mapping[str, TensorInfo] = MappingProxyType({}),
    publish: Publisher = replacing,
    keep_fp32: Collection[str] = (),
) -> None:
    """Write a model folder that transformers can load.

    `tensors` must arrive in the order of `shapes`. They must be finite, and in `dtype`, or in float32 for the names
    in `keep_fp32`. The `copied` tensors are written after them, byte for byte.
    """
    slots = _slots(shapes, dtype) | _slots({name: shapes[name] for name in keep_fp32}, "float32")
    slots |= {name: _Slot.for_copy(tensor) for name, tensor in copied.items()}
    files = _split_into_files(slots)
    with publish(folder) as staging:
        _copy(aux_files, staging)
        _write_json(staging / "config.json", config)
        _write_files(staging, files, iter(tensors))
        if len(files) > 1:
            total = sum(slot.size for slot in slots.values())
            weight_map = {tensor: name for name, contents in files.items() for tensor in contents}
            _write_json(staging / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_adapter(
    folder: Path, options: Mapping[str, Any], shapes: Shapes, tensors: NamedArrays, aux_files: AuxFiles
) -> None:
    """Write a PEFT adapter folder from float32 `tensors`, which must arrive in the order of `shapes`.

    The weights are never sharded, because PEFT reads only one file.
    """
    with replacing(folder) as staging:
        _copy(aux_files, staging)
        _write_json(staging / CONFIG_FILE, options)
        _write_files(staging, {WEIGHTS_FILE: _slots(shapes, "float32")}, iter(tensors))


def exported_config(model: Model, values: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config.json for an export in `dtype` of the model that was built from `values`."""
    stale = _STALE_KEYS if model.remote_code else (*_STALE_KEYS, "auto_map")
    return model.export_config(_updated_config(values, stale, dtype))


def _updated_config(values: Mapping[str, Any], stale: Collection[str], dtype: str) -> dict[str, Any]:
    config = {name: value for name, value in values.items() if name not in stale}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _updated_config(config["text_config"], stale, dtype)
    # transformers 5 reads the first name, and earlier versions the second.
    return config | {"dtype": dtype, "torch_dtype": dtype}


def _slots(shapes: Shapes, dtype: str) -> dict[str, _Slot]:
    if dtype not in _CODES:
        raise InputError(f"Cannot export a model in {dtype}. The supported dtypes are {', '.join(_CODES)}.")
    itemsize = DTYPES[_CODES[dtype]].itemsize
    return {name: _Slot(_CODES[dtype], tuple(shape), itemsize) for name, shape in shapes.items()}


def _split_into_files(slots: Mapping[str, _Slot]) -> dict[str, dict[str, _Slot]]:
    """Assign the tensors to shard files, in order. A tensor above the size limit gets a file of its own."""
    groups: list[dict[str, _Slot]] = [{}]
    used = 0
    for name, slot in slots.items():
        # The format allows no padding, and readers that map a file need each tensor aligned to its dtype.
        misaligned = slot.size and used % slot.itemsize
        if groups[-1] and (used + slot.size > _MAX_FILE_BYTES or misaligned):
            groups.append({})
            used = 0
        groups[-1][name] = slot
        used += slot.size
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": contents for number, contents in enumerate(groups, 1)}


def _write_files(
    folder: Path, files: Mapping[str, Mapping[str, _Slot]], tensors: Iterator[tuple[str, NDArray[Any]]]
) -> None:
    for name, contents in files.items():
        with (folder / name).open("wb") as file:
            file.write(
                make_header({tensor: (slot.shape, slot.code, slot.itemsize) for tensor, slot in contents.items()})
            )
            for tensor, slot in contents.items():
                if slot.original:
                    _copy_bytes(tensor, slot.original, file)
                else:
                    progress.write(file, _bytes_of(next(tensors, None), tensor, slot))
    # This last `next` also lets a generator finish, so that it runs any collective that follows its last tensor.
    if extra := next(tensors, None):
        raise ShapeError(f"Export got {extra[0]} after the last tensor that was declared.")


def _bytes_of(item: tuple[str, NDArray[Any]] | None, name: str, slot: _Slot) -> memoryview:
    """Check a tensor against its slot, and return its bytes.

    This is a separate function so that no variable keeps one tensor alive while the next is computed.
    """
    if item is None:
        raise ShapeError(f"Export ran out of tensors at {name}.")
    (given, array), dtype = item, DTYPES[slot.code]
    if (given, array.shape, array.dtype) != (name, slot.shape, dtype):
        raise ShapeError(
            f"Export got {given} {array.dtype} {list(array.shape)}, expected {name} {dtype} {list(slot.shape)}."
        )
    if not is_finite(array):
        raise NonFiniteError(f"{name} has NaN or infinite values in {dtype}, so nothing was exported.")
    return np.ravel(array).view(np.uint8).data


def _copy_bytes(name: str, tensor: TensorInfo, target: BinaryIO) -> None:
    """Copy a tensor that training has not changed. If it is not finite, that is the base model's own property."""
    finite = True
    for chunk in _chunks(tensor):
        progress.write(target, chunk)
        finite = finite and _is_finite_chunk(chunk, tensor)
    if not finite:
        logging.getLogger(__name__).warning(
            "xsp: warning: %s has NaN or infinite values in the base model, and is exported unchanged.", name
        )


def require_finite(tensors: Mapping[str, TensorInfo]) -> None:
    """Read stored tensors, and raise an error for the first that has NaN or infinite values."""
    for name, tensor in tensors.items():
        if not all(_is_finite_chunk(chunk, tensor) for chunk in _chunks(tensor)):
            raise NonFiniteError(f"{name} has NaN or infinite values in {tensor.path}, so nothing was exported.")


def _is_finite_chunk(chunk: bytes, tensor: TensorInfo) -> bool:
    return tensor.dtype not in DTYPES or is_finite(np.frombuffer(chunk, DTYPES[tensor.dtype]))


def _chunks(tensor: TensorInfo) -> Iterator[bytes]:
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        while size := min(tensor.end - file.tell(), _COPY_BYTES):
            if len(chunk := file.read(size)) < size:
                raise XspError(f"{tensor.path} was truncated during the export.")
            yield chunk
            progress.mark()


def _copy(files: AuxFiles, folder: Path) -> None:
    for file in files:
        if isinstance(file, TextFile):
            (folder / file.name).parent.mkdir(exist_ok=True)
            (folder / file.name).write_bytes(file.text.encode())
        else:
            copy = copy_as_utf8 if file.suffix in (".json", ".jinja") else shutil.copyfile
            copy(file, folder / file.name)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")
