"""The files that an export takes from the base model: tokenizer files, image processor configs and remote code."""

import re
from collections.abc import Iterator
from pathlib import Path

from xsp.hub.source import ModelSource
from xsp.io.json import read_json_object
from xsp.nn.model import Model

_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")

_LOCAL_CLASS = re.compile(r"(\w+)\.\w+")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.\s*(?:import\s+)?(\w+)", re.MULTILINE)


def aux_files_of(source: ModelSource, model: Model) -> tuple[Path, ...]:
    """Return the files to copy into an export of `model`, and download them if necessary."""
    files = source.aux_files()
    if "vision_config" in source.config:
        files += filter(None, map(source.file, _PROCESSOR_FILES))
    # A tokenizer without a tokenizer.json may need its own class, even if the model does not.
    if model.remote_code or not source.file("tokenizer.json"):
        files += _remote_code_files(source, source.config.get("auto_map") if model.remote_code else None)
    return tuple(dict.fromkeys(files))


def _remote_code_files(source: ModelSource, auto_map: object) -> list[Path]:
    """Return the Python files that `auto_map` and that of the tokenizer name, and the files that they import.

    The files are searched as text, and are never run.
    """
    tokenizer = source.file("tokenizer_config.json")
    pending = list(_modules([auto_map, tokenizer and read_json_object(tokenizer).get("auto_map")]))
    found: dict[str, Path | None] = {}
    while pending:
        if (module := pending.pop()) not in found:
            found[module] = file = source.file(f"{module}.py")
            pending += [name.decode() for name in _RELATIVE_IMPORT.findall(file.read_bytes())] if file else []
    return sorted(filter(None, found.values()))


def _modules(auto_map: object) -> Iterator[str]:
    """Yield the local modules in an `auto_map`. Skip those of other repositories (`owner/name--module.Class`)."""
    if isinstance(auto_map, dict | list):
        for item in auto_map.values() if isinstance(auto_map, dict) else auto_map:
            yield from _modules(item)
    elif isinstance(auto_map, str) and (local := _LOCAL_CLASS.fullmatch(auto_map)):
        yield local[1]
