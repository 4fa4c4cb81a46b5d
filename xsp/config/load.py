"""Loading a validated config from a command's arguments. One error lists every problem."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from pydantic import ValidationError

from xsp.config import keys, unknown
from xsp.config.compat.mindformers import job
from xsp.config.compat.mindformers.reader import MindFormersConfig
from xsp.config.schema import Config
from xsp.config.settings import Setting, from_argument, from_file, shown
from xsp.errors import InputError, raise_problems

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]
"""A config file, or a mapping of sections or dotted keys."""


def as_arguments(config: ConfigLike) -> list[str]:
    """Return the command-line arguments that give this config."""
    if isinstance(config, str | os.PathLike):
        return [os.fspath(config)]
    to_json = json.JSONEncoder(default=os.fspath, ensure_ascii=False).encode
    try:
        return [f"{key}={x if isinstance(x, str | os.PathLike) else to_json(x)}" for key, x in config.items()]
    except (TypeError, AttributeError):
        raise InputError(
            "A config must be a file's path, or a dict of numbers, text, paths, lists and dicts."
        ) from None


def load(arguments: Sequence[str]) -> Config:
    """Load the config from the arguments `[CONFIG] [key=value ...]`. Later arguments override earlier ones."""
    return load_with_notes(arguments)[0]


def load_with_notes(arguments: Sequence[str]) -> tuple[Config, list[str]]:
    """Load the config, and also return notes for the user about settings that have no effect."""
    problems: list[str] = []
    loaded = load_leniently(arguments, problems)
    raise_problems(problems)
    assert loaded
    return loaded


def load_leniently(
    arguments: Sequence[str], problems: list[str], defaults: Mapping[str, Any] = MappingProxyType({})
) -> tuple[Config, list[str]] | None:
    """Like `load_with_notes`, but drop invalid settings and append their errors to `problems`.

    Return None if a required key is missing. `defaults` supplies additional defaults, by dotted key.
    """
    given, notes = _settings(arguments, problems)
    settings = [*(Setting(key, value) for key, value in defaults.items()), *given]
    known = [setting for setting in settings if keys.takes_value(setting.key)]
    problems.extend(unknown.problem(setting) for setting in settings if not keys.takes_value(setting.key))
    try:
        return Config.model_validate(_nested(known)), notes
    except ValidationError as error:
        last = {setting.key: setting for setting in known}
        # pydantic reports a value once for each member of a union that it fails.
        problems.extend(dict.fromkeys(_invalid(detail, last) for detail in error.errors()))
        bad = {".".join(map(str, detail["loc"][:2])) for detail in error.errors()}
    with suppress(ValidationError):
        return Config.model_validate(
            _nested([setting for setting in known if ".".join(keys.names_of(setting.key)[:2]) not in bad])
        ), notes
    return None


def _settings(arguments: Sequence[str], problems: list[str]) -> tuple[list[Setting], list[str]]:
    # Sweeps use folder names such as lr=1e-5, so an argument with an equals sign may still be a file.
    # Path.is_file would raise for an override longer than a file name can be.
    has_file = bool(arguments) and ("=" not in arguments[0] or os.path.isfile(arguments[0]))  # noqa: PTH113
    file_settings = from_file(arguments[0], problems) if has_file else []
    overrides = [setting for argument in arguments[has_file:] for setting in from_argument(argument, problems)]
    notes: list[str] = []
    may_be_mindformers = has_file and not unknown.names_a_foreign_model(file_settings)
    if may_be_mindformers and (mindformers := MindFormersConfig.of(arguments[0], file_settings, problems)):
        file_settings, notes = job.translate(mindformers, {setting.key: setting.value for setting in overrides})
    elif unknown.are_many(file_settings):
        problems.append(unknown.summary(arguments[0], file_settings))
        file_settings = [setting for setting in file_settings if keys.takes_value(setting.key)]
    return [*file_settings, *overrides], notes


def _nested(settings: list[Setting]) -> dict[str, Any]:
    tree: dict[str, Any] = {section: {} for section in keys.SECTIONS}
    for setting in settings:
        *parents, name = keys.names_of(setting.key)
        branch = tree
        for parent in parents:
            if not isinstance(branch.get(parent), dict):
                branch[parent] = {}
            branch = branch[parent]
        branch[name] = setting.value
    return tree


def _invalid(detail: Mapping[str, Any], settings: Mapping[str, Setting]) -> str:
    """Rewrite one pydantic error as a message with the key, its value and the valid values."""
    key = ".".join(detail["loc"][:2])
    expected = detail["ctx"]["error"] if detail["type"] == "value_error" else keys.expectation(key)
    if key == keys.COLUMNS:
        key, expected = f"{key}.{detail['loc'][2]}", "the name of a field that xsp reads, or null to ignore the column"
    if key not in settings:
        return f"{key} is not set. It must be {expected}."
    setting = settings[key]
    near = difflib.get_close_matches(str(setting.value).lower(), keys.choices(key) if key in keys.FIELDS else (), n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return f"{setting.place}{key} is {shown(setting.value)}, but must be {expected}.{guess}"
