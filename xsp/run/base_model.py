"""Finds the base model of a run again, and checks that it has not changed."""

from dataclasses import replace
from pathlib import Path

from xsp.config.schema import Config
from xsp.errors import InputError
from xsp.hub.digest import model_digest
from xsp.hub.peft.naming import CONFIG_FILE
from xsp.hub.source import ModelSource, customized, locate
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.io.json import read_json_object
from xsp.run.metadata import RunMetadata
from xsp.run.trainable import build_base


def checked_base(record: RunMetadata, config: Config, moved: str | None, adapter: Path | None = None) -> ModelSource:
    """Return the run's base model, with its weights on disk, after comparing its checksum with the run's.

    `moved` is the model's new path, if it is no longer at `model.path`. `adapter` is the folder of the run's final
    adapter, if there is one.
    """
    source, pretrained = locate(moved) if moved else _at_commit(config, adapter), config.model.init == "pretrained"
    source = customized(source.fetch_weights() if pretrained else source, config.model)
    if wanted := record.base_digest or ("" if config.lora.path else record.model_digest):
        weights = PretrainedWeights(source, build_base(source, config)) if pretrained else None
        if model_digest(source, weights, None) != wanted:
            raise InputError(
                f"{source.name} is not the model that the run started from: its config or weights differ. Pass the "
                "right model with --base."
            )
    return source


def _at_commit(config: Config, adapter: Path | None) -> ModelSource:
    """Locate the base model. For a Hub model, use the commit that `adapter` records, even if there is a newer one."""
    source, revision = _located(config), read_json_object(adapter / CONFIG_FILE).get("revision") if adapter else None
    if not source.repository or revision in (None, source.repository.revision):
        return source
    repository = replace(source.repository, revision=revision)
    if not (file := repository.file("config.json")):
        raise InputError(
            f"Base model {source.name} at revision {revision} is not in the cache and could not be downloaded. "
            "Pass its folder with --base."
        )
    return ModelSource(source.name, read_json_object(file), file, repository)


def _located(config: Config) -> ModelSource:
    try:
        return locate(config.model.path)
    except InputError as error:
        raise InputError(
            f"{error}\nThat is the run's base model. If it has moved, pass its folder with --base."
        ) from None
