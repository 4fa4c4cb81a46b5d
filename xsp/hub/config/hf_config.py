"""A typed reader of config.json with `model.overrides` applied. It tracks reads, so no setting is silently ignored."""

import copy
import difflib
import json
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from xsp.errors import InputError
from xsp.hub.config.unsupported import RULES
from xsp.hub.weights.fp8 import block_of

# transformers uses the first of these sections that is not empty.
ROPE_SECTIONS = ("rope_scaling", "rope_parameters")

# These keys may be inside a RoPE section or at the top level. The value inside the section has priority.
_ROPE_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor")

ORIGINAL_LENGTH = "original_max_position_embeddings"
MROPE_KEYS = ("mrope_section", "mrope_interleaved")

FULL, SLIDING = "full_attention", "sliding_attention"

_TEXT = "text_config"

_OTHER_LAYER_LISTS = ("mlp_layer_types", "attn_type_list")
_DERIVE_LAYER_TYPES = ("use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval")

# No family reads these keys, but an export does, so they may be overridden even in a config that lacks them.
_EXPORTED = {"bos_token_id", "eos_token_id", "max_position_embeddings"}


class HFConfig:
    """A config.json with `model.overrides` applied. `origin` names the file in error messages.

    A model family reads the settings that it implements, and then `finish` rejects the unsupported ones. Reading a
    setting with any method declares that the family handles it.
    """

    def __init__(
        self, values: Mapping[str, Any], origin: str, overrides: Mapping[str, Any] = MappingProxyType({})
    ) -> None:
        self.text: HFConfig | None = None
        """The nested `text_config`, if any. An override applies to each level that has its key, or else to this one."""
        nested, more = values.get(_TEXT), overrides.get(_TEXT, {})
        if isinstance(nested, dict) and isinstance(more, dict):
            inner = {name: value for name, value in overrides.items() if name in nested or name not in values}
            self.text = HFConfig(nested, f"{origin}: {_TEXT}", inner | more)
            overrides = {name: value for name, value in overrides.items() if name in values and name != _TEXT}
        self.values: dict[str, Any] = apply_overrides(values, overrides) | (
            {_TEXT: self.text.values} if self.text else {}
        )
        self.origin = origin
        self._stored = frozenset(values)
        self._overridden = tuple(overrides)
        self._read: set[str] = set()
        self._defaults: dict[str, Any] = {}

    @property
    def model_type(self) -> str:
        value = self.get("model_type")
        if not isinstance(value, str) or not value:
            raise self.refuse("model_type", "it must be the name of the model's family")
        return value

    def set_defaults(self, **defaults: Any) -> None:
        """Set the values of absent keys. They take priority over the `default` argument of each reader."""
        self._defaults = defaults | self._defaults

    def is_overridden(self, name: str) -> bool:
        return name in self._overridden

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value without validation, or `default` if it is absent or null."""
        self._read.add(name)
        value = self.values.get(name, self._defaults.get(name))
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        """Return a positive integer. The setting is required unless there is a default."""
        return self._integer(name, 1, default)

    def count(self, name: str, default: int) -> int:
        """Return an integer that is 0 or more."""
        return self._integer(name, 0, default)

    def optional_size(self, name: str, default: int | None = None) -> int | None:
        """Return a positive integer, None if the setting is null, or `default` if it is absent."""
        if self.get(name) is not None:
            return self.size(name)
        return None if name in self.values or name in self._defaults else default

    def number(self, name: str, default: float | None = None) -> float:
        """Return a finite number. The setting is required unless there is a default."""
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not -math.inf < value < math.inf:
            raise self.refuse(name, "it must be a number")
        return float(value)

    def above(self, name: str, floor: float, default: float | None = None) -> float:
        """Return a number that is greater than `floor`."""
        value = self.number(name, default)
        if value <= floor:
            raise self.refuse(name, f"it must be above {floor:g}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        """Return a boolean, or `default` if the setting is absent or null."""
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.refuse(name, "it must be true or false")
        return value

    def only(self, name: str, *supported: Any) -> None:
        """Reject the setting unless it is absent, null or one of `supported`."""
        value = self.get(name)
        if value is not None and value not in supported:
            choices = " or ".join(map(_show, supported))
            raise self.refuse(name, f"xsp supports only {choices}" if supported else "xsp does not support it")

    def refuse(self, name: str, why: str) -> InputError:
        """Return an InputError that names a setting, where it was set, its value and the reason `why`."""
        where = f"model.overrides.{name}" if name in self._overridden else f"{self.origin}: {name}"
        value = _show(self.values[name]) if name in self.values else "missing"
        return InputError(f"{where} is {value}: {why.rstrip('.')}.")

    def finish(self) -> None:
        """Raise one InputError that lists all unsupported settings and mistyped overrides, if there are any."""
        problems = [*self._unknown_overrides(), *self._unsupported(), *self._miscounted_layers(), *self._invalid_eos()]
        if problems:
            raise InputError("\n".join(map(str, problems)))

    def _integer(self, name: str, minimum: int, default: int | None) -> int:
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
            raise self.refuse(name, f"it must be an integer of at least {minimum}")
        return value

    def _unknown_overrides(self) -> list[InputError]:
        known = self._read | self._stored | _EXPORTED
        errors = []
        for name in self._overridden:
            if name not in known and name not in RULES:
                near = difflib.get_close_matches(name, known, n=1)
                guess = f" Did you mean {near[0]!r}?" if near else ""
                errors.append(InputError(f"model.overrides.{name} is not a setting of {self.origin}.{guess}"))
        return errors

    def _unsupported(self) -> list[InputError]:
        return [
            self.refuse(name, RULES[name].why)
            for name, value in self.values.items()
            if name in RULES
            and name not in self._read
            and value is not None
            and not RULES[name].harmless(value, self.values)
        ]

    def _invalid_eos(self) -> list[InputError]:
        value = self.values["eos_token_id"] if "eos_token_id" in self._overridden else None
        if value is None or all(type(item) is int for item in (value if isinstance(value, list) else [value])):
            return []
        return [self.refuse("eos_token_id", "it must be null, a token id or a list of token ids")]

    def _miscounted_layers(self) -> list[InputError]:
        kinds, layers = self.values.get("layer_types"), self.values.get("num_hidden_layers")
        if isinstance(kinds, list) and layers is not None and len(kinds) != layers:
            return [self.refuse("layer_types", f"it names {len(kinds)} layers, and num_hidden_layers is {layers}")]
        return []


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` with `overrides` applied, and with dependent settings updated to match."""
    merged = copy.deepcopy(dict(values))
    changes = copy.deepcopy(dict(overrides))
    if block_of(changes.get("quantization_config")) not in (None, block_of(values.get("quantization_config"))):
        raise InputError("model.overrides.quantization_config cannot change how weights are stored. Edit config.json.")
    if any(is_by_layer_type(config.get("rope_parameters")) for config in (merged, changes)):
        _override_rope_by_layer_type(merged, changes)
    elif any(name in changes for name in (*ROPE_SECTIONS, *_ROPE_TOP_LEVEL_KEYS)):
        use_old_rope_keys(merged)
        _override_rope(merged, changes)
    if "layer_types" not in changes:
        _fit_layer_types(merged, changes)
    for name in _OTHER_LAYER_LISTS:
        if isinstance(kinds := merged.get(name), list) and isinstance(layers := changes.get("num_hidden_layers"), int):
            merged[name] = kinds[:layers] + kinds[-1:] * (layers - len(kinds))
    return merged | changes


def is_by_layer_type(section: Any) -> bool:
    """Return whether a RoPE section has separate settings for each layer type, as Gemma 3's has in transformers 5."""
    return isinstance(section, dict) and bool({FULL, SLIDING} & section.keys())


def use_old_rope_keys(config: dict[str, Any]) -> None:
    """Move each RoPE setting to its old key (`rope_theta`, `rope_scaling`), which all transformers versions read."""
    for name in reversed(ROPE_SECTIONS):
        if isinstance(config.get(name), dict) and not is_by_layer_type(config[name]):
            section = config.pop(name)
            _move_to_top_level(section, config)
            if section:
                config["rope_scaling"] = section


def _override_rope(config: dict[str, Any], changes: dict[str, Any]) -> None:
    """Move a RoPE section from `changes` into `config`.

    A section with a type replaces the stored scaling. A section without a type updates it.
    """
    given = [name for name in ROPE_SECTIONS if name in changes]
    if len(given) > 1:
        raise InputError("model.overrides has both rope_scaling and rope_parameters, which are one setting. Keep one.")
    for name in given:
        section = changes.pop(name)
        if section is not None and not isinstance(section, dict):
            raise InputError(f"model.overrides.{name} is {section!r}: it must be a mapping or null.")
        if section is not None:
            _move_to_top_level(section, config)
            if ORIGINAL_LENGTH in section and ORIGINAL_LENGTH in config:  # The top level has priority.
                config[ORIGINAL_LENGTH] = section[ORIGINAL_LENGTH]
            if not {"type", "rope_type"} & section.keys() and isinstance(config.get("rope_scaling"), dict):
                section = config["rope_scaling"] | section
        stored = config.get("rope_scaling")
        # M-RoPE has no effect on text, but an exported model needs its keys for images.
        if mrope := {key: stored[key] for key in MROPE_KEYS if isinstance(stored, dict) and key in stored}:
            section = mrope | (section or {"rope_type": "default"})
        config["rope_scaling"] = section or None


def _override_rope_by_layer_type(config: dict[str, Any], changes: dict[str, Any]) -> None:
    """Move the RoPE settings from `changes` into `config`. Those that name no layer type apply to full attention."""
    given = changes.pop("rope_parameters") if is_by_layer_type(changes.get("rope_parameters")) else {}
    general = {name: changes.pop(name) for name in (*ROPE_SECTIONS, "rope_theta") if name in changes}
    local = {"rope_theta": changes.pop("rope_local_base_freq")} if "rope_local_base_freq" in changes else {}
    updates = [(FULL, general), (SLIDING, local), *((kind, {"rope_parameters": new}) for kind, new in given.items())]
    sections = config["rope_parameters"] if is_by_layer_type(config.get("rope_parameters")) else {}
    if not sections:
        use_old_rope_keys(config)
        sections[FULL] = config.pop("rope_scaling", None) or {}
    for kind, update in updates:
        if update:
            layer = apply_overrides({"rope_parameters": sections.get(kind) or {}}, update)
            sections[kind] = {"rope_type": "default"} if not layer.get("rope_scaling") else {}
            sections[kind] |= (layer.pop("rope_scaling", None) or {}) | layer
    config["rope_parameters"] = sections


def _move_to_top_level(section: dict[str, Any], config: dict[str, Any]) -> None:
    config.update({name: section.pop(name) for name in _ROPE_TOP_LEVEL_KEYS if name in section})


def _fit_layer_types(config: dict[str, Any], changes: Mapping[str, Any]) -> None:
    kinds, layers = config.get("layer_types"), changes.get("num_hidden_layers")
    if not isinstance(kinds, list) or not kinds:
        return
    if any(name in changes and changes[name] != config.get(name) for name in _DERIVE_LAYER_TYPES):
        # The list was derived from these keys, and would take priority over their new values.
        del config["layer_types"]
    elif isinstance(layers, int) and layers >= 1:
        if layers > len(kinds) and any(kind != kinds[0] for kind in kinds):
            raise InputError(
                f"model.overrides.num_hidden_layers is {layers}, but layer_types names {len(kinds)} layers of mixed "
                "kinds. Override layer_types as well."
            )
        config["layer_types"] = kinds[:layers] + kinds[:1] * (layers - len(kinds))


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 120 else f"{text[:117]}..."
