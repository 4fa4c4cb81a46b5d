"""RoPE frequencies from config.json (`rope_scaling` or `rope_parameters`), with each supported scaling.

At position 1M, the last bit of a frequency changes its angle by up to 0.06 radians. The arithmetic here is therefore in
float32, and rounds at the same points as transformers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from xsp.errors import InputError
from xsp.hub.config.hf_config import MROPE_KEYS, ORIGINAL_LENGTH, ROPE_SECTIONS, HFConfig

Floats = NDArray[np.float32]
_f32 = np.float32

_PARTIAL = "partial_rotary_factor"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", _PARTIAL)
_NO_ALIASES: Mapping[str, str] = {}


@dataclass(frozen=True, eq=False)
class Rope:
    """RoPE rotates pair i of a head by position x frequencies[i], and multiplies cos and sin by `scale`."""

    frequencies: Floats
    scale: float
    all_dim_scale: float = 1.0
    """The factor from YaRN's `mscale_all_dim`, for families that also scale the dimensions without RoPE."""
    for_length: Callable[[int], Floats] | None = None
    """Gives the frequencies for a document of a given length, if they depend on it."""


@dataclass(frozen=True)
class _Unscaled:
    """The inputs that every RoPE scaling method starts from."""

    model: HFConfig
    section: HFConfig
    theta: float
    dim: int

    def periods(self) -> Floats:
        """Return the positions per radian of each pair.

        NumPy's float32 power often differs from torch's in the last bit. Its float64 power, rounded, matches.
        """
        exponents = np.arange(0, self.dim, 2, dtype=_f32) / _f32(self.dim)
        return np.power(float(_f32(self.theta)), exponents.astype(np.float64)).astype(_f32)

    def original_length(self) -> int:
        for settings in (self.model, self.section):
            if settings.get(ORIGINAL_LENGTH) is not None:
                return settings.size(ORIGINAL_LENGTH)
        return self.model.size("max_position_embeddings")


def read_rope(
    settings: HFConfig,
    dim: int,
    default_theta: float = 10000.0,
    *,
    partial: float | None = None,
    mrope: bool = False,
    aliases: Mapping[str, str] = _NO_ALIASES,
    section: HFConfig | None = None,
) -> Rope:
    """Return the RoPE of a head of `dim` channels. It applies to the first 2 x len(frequencies) channels.

    `partial` is the family's default `partial_rotary_factor`, or None if the family has no partial RoPE. `mrope`
    accepts the M-RoPE keys, which divide the pairs among time, height and width. They have no effect on text, where
    those three positions are equal. `aliases` maps the family's other names for scaling types to the usual ones.
    `section` replaces the config's RoPE settings, for a family that has separate ones for each layer type.
    """
    if dim < 2 or dim % 2:
        raise InputError(f"{settings.origin}: RoPE needs an even head_dim, but it is {dim}.")
    if section is None:
        section = rope_section(settings)
        theta = _theta(settings, section, default_theta)
    else:
        theta = section.above("rope_theta", 1, default_theta)
    rotary_dim = _rotary_dim(settings, section, dim, partial)
    kind = _kind(section, {**aliases, **({"mrope": "default"} if mrope else {})})
    scaling, keys = _SCALINGS[kind]
    known = (*_COMMON_KEYS, *keys, *(MROPE_KEYS if mrope else ()))
    for name in section.values:
        if name not in known and section.get(name) is not None:
            raise section.refuse(name, f'rope_type "{kind}" accepts {", ".join(keys) or "no settings"}')
    return scaling(_Unscaled(settings, section, theta, rotary_dim))


def _rotary_dim(settings: HFConfig, section: HFConfig, dim: int, default: float | None) -> int:
    if default is None:
        section.only(_PARTIAL, 1)
        return dim
    # The section has priority, because transformers also saves the family's default at the top level.
    fraction = section.number(_PARTIAL, settings.number(_PARTIAL, default))
    rotary_dim = int(dim * fraction)
    if not 0 < fraction <= 1 or rotary_dim < 2 or rotary_dim % 2:
        holder = settings if section.get(_PARTIAL) is None else section
        raise holder.refuse(_PARTIAL, f"{fraction:g} of a head's {dim} channels must be an even number from 2 to {dim}")
    return rotary_dim


def rope_section(settings: HFConfig) -> HFConfig:
    """Return the config's `rope_scaling` or `rope_parameters`."""
    for name in ROPE_SECTIONS:
        if not isinstance(settings.get(name, {}), dict):
            raise settings.refuse(name, "it must be a mapping or null")
    name = next((name for name in ROPE_SECTIONS if settings.get(name)), ROPE_SECTIONS[0])
    return HFConfig(settings.get(name, {}), f"{settings.origin}: {name}")


def _kind(section: HFConfig, aliases: Mapping[str, str]) -> str:
    names = {**{name: name for name in _SCALINGS}, **aliases}
    section.only("rope_type", *names)
    section.only("type", *names)
    kind: str = section.get("rope_type", section.get("type", "default"))
    if names[section.get("type", kind)] != names[kind]:
        raise section.refuse("type", f'rope_type is "{kind}", and they must agree')
    return names[kind]


def _theta(settings: HFConfig, section: HFConfig, default: float) -> float:
    theta = section.above("rope_theta", 1, settings.above("rope_theta", 1, default))
    # Versions of transformers differ in which of these they read.
    for other in (settings.get("rope_theta"), settings.get("rope_parameters", {}).get("rope_theta")):
        if other is not None and other != theta:
            raise InputError(
                f"{settings.origin}: rope_theta may be {other} or {theta}, because the old keys (rope_theta, "
                "rope_scaling) and the new key (rope_parameters) disagree. Keep one, or set model.overrides.rope_theta."
            )
    return theta


def _default(base: _Unscaled) -> Rope:
    return Rope(np.reciprocal(base.periods()), 1.0)


def _linear(base: _Unscaled) -> Rope:
    factor = _f32(base.section.above("factor", 0))
    return Rope((np.reciprocal(base.periods()) / factor).astype(_f32), 1.0)


def _dynamic(base: _Unscaled) -> Rope:
    """Dynamic NTK scaling raises the base for a document that is longer than `max_position_embeddings`."""
    factor, limit, unscaled = (
        base.section.above("factor", 0),
        base.model.size("max_position_embeddings"),
        _default(base),
    )
    if base.dim == 2:
        return unscaled  # The first frequency does not depend on the base.

    def for_length(length: int) -> Floats:
        if length <= limit:
            return unscaled.frequencies
        growth = _f32(factor) * _f32(length) / _f32(limit) - _f32(factor - 1)
        theta = _f32(base.theta) * _f32(float(growth) ** (base.dim / (base.dim - 2)))
        return _default(replace(base, theta=float(theta))).frequencies

    return replace(unscaled, for_length=for_length)


def _longrope(base: _Unscaled) -> Rope:
    """LongRoPE has one factor per pair for documents up to the original length, and another for longer ones."""

    def frequencies(name: str) -> Floats:
        factors, pairs = base.section.get(name), base.dim // 2
        numbers = isinstance(factors, list) and all(type(x) in (int, float) and 0 < x < math.inf for x in factors)
        if not numbers or len(factors) != pairs:
            raise base.section.refuse(name, f"it must be a list of {pairs} numbers above 0, one for each rotated pair")
        scaled: Floats = np.array(factors, _f32) * base.periods()
        return np.reciprocal(scaled)

    short, long, original = frequencies("short_factor"), frequencies("long_factor"), base.original_length()
    factor = base.section.above("factor", 0, base.model.size("max_position_embeddings") / original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    scale = base.section.above("attention_factor", 0, usual)
    return Rope(short, scale, for_length=lambda length: long if length > original else short)


def _llama3(base: _Unscaled) -> Rope:
    factor, original = _f32(base.section.above("factor", 0)), base.original_length()
    low = base.section.above("low_freq_factor", 0)
    high = base.section.number("high_freq_factor")
    if high < low:
        raise base.section.refuse("high_freq_factor", f"it must be at least low_freq_factor, {low:g}")
    unscaled = np.reciprocal(base.periods())
    # torch computes number / tensor as number * reciprocal(tensor), which rounds differently.
    wavelengths = np.reciprocal(unscaled) * _f32(2 * math.pi)
    fraction = (np.reciprocal(wavelengths) * _f32(original) - _f32(low)) / _f32(high - low or 1)
    blended = (_f32(1) - fraction) * unscaled / factor + fraction * unscaled
    bands = [wavelengths > _f32(original / low), wavelengths < _f32(original / high)]
    return Rope(np.select(bands, [unscaled / factor, unscaled], blended).astype(_f32), 1.0)


def _yarn(base: _Unscaled) -> Rope:
    if "factor" in base.section.values and base.section.get("factor") is None:
        factor = base.model.size("max_position_embeddings") / base.original_length()
    else:
        factor = base.section.above("factor", 0)
    periods, kept = base.periods(), _f32(1) - _yarn_ramp(base)
    frequencies = np.reciprocal(_f32(factor) * periods) * (_f32(1) - kept) + np.reciprocal(periods) * kept
    return Rope(frequencies.astype(_f32), *_yarn_scales(base.section, factor))


def _yarn_ramp(base: _Unscaled) -> Floats:
    """Return YaRN's interpolation weight for each pair.

    It is 0 for pairs that rotate more than `beta_fast` times within the original length, and rises to 1 for pairs that
    rotate fewer than `beta_slow` times.
    """

    def pair(name: str, default: float) -> float:
        rotations = base.section.above(name, 0) if base.section.get(name) else default
        return base.dim * math.log(base.original_length() / (rotations * 2 * math.pi)) / (2 * math.log(base.theta))

    low, high = pair("beta_fast", 32), pair("beta_slow", 1)
    # transformers treats null as false here, and an absent key as true.
    if base.section.flag("truncate", "truncate" not in base.section.values):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, base.dim - 1)
    ramp = (np.arange(base.dim // 2, dtype=_f32) - _f32(low)) / _f32(high - low or 0.001)
    return np.clip(ramp, 0, 1).astype(_f32)


def _yarn_scales(section: HFConfig, factor: float) -> tuple[float, float]:
    def growth(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    mscale, all_dim = section.number("mscale", 0), section.number("mscale_all_dim", 0)
    usual = growth(mscale) / growth(all_dim) if mscale and all_dim else growth(1)
    return section.above("attention_factor", 0, usual), growth(all_dim)


_SCALINGS: dict[str, tuple[Callable[[_Unscaled], Rope], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ("factor",)),
    "dynamic": (_dynamic, ("factor",)),
    "longrope": (_longrope, ("short_factor", "long_factor", "factor", "attention_factor", ORIGINAL_LENGTH)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH)),
    "yarn": (
        _yarn,
        (
            "factor",
            ORIGINAL_LENGTH,
            "attention_factor",
            "mscale",
            "mscale_all_dim",
            "beta_fast",
            "beta_slow",
            "truncate",
        ),
    ),
}
