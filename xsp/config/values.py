"""The kinds of value that settings take, and the spellings that each accepts."""

import math
import os
import re
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

from xsp.nn.adapter import ALL_LINEAR

DTYPE_NAMES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32"}


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _names_as_list(value: object) -> object:
    """As a regular expression `q_proj,v_proj` could match nothing, so it can only mean names."""
    if isinstance(value, str) and re.fullmatch(r"\w+|[\w.]+( *, *[\w.]+)+", value):
        return re.findall(r"[\w.]+", value)
    return ALL_LINEAR if value == [ALL_LINEAR] else value


def _in_tokens(value: object) -> object:
    """A context of 32k is 32,768 tokens. Other counts take no such letter: 10k steps would mean 10,000."""
    if isinstance(value, str) and (short := re.fullmatch(r"([0-9]{1,9})([kKM])", value)):
        return int(short[1]) << (20 if short[2] == "M" else 10)
    return value


def _dtype_in_full(value: object) -> object:
    return DTYPE_NAMES.get(value.lower().removeprefix("torch."), value) if isinstance(value, str) else value


def _path_or_blend(value: object, path: ValidatorFunctionWrapHandler) -> object:
    if not isinstance(value, list | tuple):
        return path(value)
    if not value or len(value) % 2 or not all(isinstance(item, str | os.PathLike) for item in value[1::2]):
        raise ValueError("a path, or a blend [weight, path, weight, path, ...] with quotes round a path of digits")
    blend = tuple(path(item) if place % 2 else _weight(item) for place, item in enumerate(value))
    return blend if len(blend) > 2 else blend[1]


def _weight(value: object) -> float:
    try:
        weight = float(str(value))
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise ValueError(f"a blend whose weights are numbers above 0, which {value!r} is not")
    return weight


IN_TOKENS, ONE_OR_MORE = BeforeValidator(_in_tokens), BeforeValidator(_as_list)

Location = Annotated[str, Field(strict=True, pattern=r"^[^\x00]+$"), BeforeValidator(_path_as_text)]
Switch = Annotated[bool, Field(strict=True, description="true or false")]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31, description="a whole number from 1 up, below 2^31")]
CountOrAuto = Annotated[Count | Literal["auto"], Field(description="auto, or a whole number from 1 up, below 2^31")]
CountOrNull = Annotated[Count | None, Field(description="null, or a whole number from 1 up, below 2^31")]
Whole = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False, description="a number from 0 up")]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False, description="a number above 0")]
Share = Annotated[float, Field(strict=True, ge=0, lt=1)]
Dtype = Annotated[Literal["auto", "float32", "bfloat16"], BeforeValidator(_dtype_in_full)]
_Name = Annotated[str, Field(strict=True, min_length=1)]
Targets = Annotated[_Name | Annotated[tuple[_Name, ...], Field(min_length=1)], BeforeValidator(_names_as_list)]
if TYPE_CHECKING:
    PathOrBlend = str | tuple[float | str, ...]
else:
    # To pydantic it is plain text that a validator may widen, so the command line never reads it as YAML.
    PathOrBlend = Annotated[Location, WrapValidator(_path_or_blend), PlainSerializer(lambda value: value)]
