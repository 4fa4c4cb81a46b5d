"""Finds the adapter that lora.path names, in a folder or on the hub."""

import re
from pathlib import Path

from xsp.errors import InputError
from xsp.hub.adapter_names import CONFIG_FILE, WEIGHTS_FILE
from xsp.hub.remote import Repository

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate_adapter(path: str) -> tuple[str, Path, Path]:
    """The adapter's lasting name, its config and its weights."""
    try:
        folder = Path(path).expanduser().absolute()
        if folder.name in (CONFIG_FILE, WEIGHTS_FILE):
            folder = folder.parent
        if folder.exists():
            return str(folder), *_in_folder(folder)
    except (OSError, RuntimeError) as error:  # the second is for an unknown ~user
        raise InputError(f"lora.path: cannot open {path}: {error}") from None
    if not _HUB_ID.fullmatch(path):
        raise InputError(f"lora.path: there is no folder {folder}.")
    try:
        return path, *_on_hub(path)
    except InputError as error:
        raise InputError(f"lora.path: there is no folder {folder}. As a hub id: {error}") from None


def _in_folder(folder: Path) -> tuple[Path, Path]:
    if not (folder / CONFIG_FILE).is_file():
        inner = next(iter(sorted(folder.glob(f"*/{CONFIG_FILE}"))), None)
        advice = f" Did you mean {inner.parent}?" if inner else ""
        raise InputError(f"{folder} is not a PEFT adapter: it has no {CONFIG_FILE}.{advice}")
    if not (folder / WEIGHTS_FILE).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        advice = " To convert adapter_model.bin, load it with PEFT and call save_pretrained." if pickled else ""
        raise InputError(f"The adapter {folder} has no {WEIGHTS_FILE}.{advice}")
    return folder / CONFIG_FILE, folder / WEIGHTS_FILE


def _on_hub(name: str) -> tuple[Path, Path]:
    config = Repository(name, "main").file(CONFIG_FILE)
    # The cache names a snapshot's folder for its commit, so both files come from the same one.
    weights = config and Repository(name, config.parent.name).file(WEIGHTS_FILE)
    if not config or not weights:
        raise InputError(f"{name} has no {WEIGHTS_FILE if config else CONFIG_FILE}.")
    return config, weights
