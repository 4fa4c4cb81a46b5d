"""Queries on the config schema by dotted key, such as `train.steps`."""

from typing import Literal, cast, get_args, get_origin

from xsp.config.schema import Config, Location, PathOrBlend, Section

SECTIONS = {name: cast(type[Section], field.annotation) for name, field in Config.model_fields.items()}
FIELDS = {f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()}
OVERRIDES, COLUMNS = "model.overrides", "data.columns"
MAPPINGS = (OVERRIDES, COLUMNS)
"""The keys whose sub-keys are not fixed by the schema."""
DATA_PATHS = ("data.path", "data.eval_path")


def is_group(key: str) -> bool:
    """Return whether `key` contains other keys."""
    return key in SECTIONS or key in MAPPINGS


def takes_value(key: str) -> bool:
    """Return whether `key` is a single known setting, as opposed to a section or an unknown key."""
    if key.startswith(f"{OVERRIDES}."):
        return all(key.split("."))
    if key.startswith("objective."):  # The objective itself checks its keys.
        return key.count(".") == 1 and key != "objective."
    return key.startswith(f"{COLUMNS}.") or (key in FIELDS and key not in MAPPINGS)


def names_of(key: str) -> list[str]:
    """Split a dotted key into the names of its levels. The name of a data column may itself contain dots."""
    return key.split(".", 2 if key.startswith(f"{COLUMNS}.") else -1)


def is_text(key: str) -> bool:
    """Return whether the value of `key` is a string, even if it looks like a number or like YAML."""
    return key in FIELDS and (FIELDS[key].annotation is str or is_optional_text(key) or bool(choices(key)))


def is_optional_text(key: str) -> bool:
    """Return whether `key` accepts null as well as a string."""
    return key in FIELDS and bool({Location, PathOrBlend} & set(get_args(FIELDS[key].annotation)))


def choices(key: str) -> tuple[str, ...]:
    """Return the allowed values of `key` if it is an enumeration, and otherwise an empty tuple."""
    annotation = FIELDS[key].annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def expectation(key: str) -> str:
    """Describe the valid values of `key`, to complete the sentence "... must be"."""
    if words := choices(key):
        return f"{', '.join(words[:-1])} or {words[-1]}"
    return str(FIELDS[key].description)
