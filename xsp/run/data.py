"""A job's training and validation data, prepared for its model."""

from dataclasses import replace
from functools import partial
from typing import Any

from xsp.config.schema import Config, DataConfig
from xsp.data.encode import LazyTokenizer
from xsp.data.prepare import PreparedData, prepare
from xsp.data.sources import absent, reject_overlap
from xsp.errors import InputError
from xsp.hub.source import ModelSource
from xsp.io.cache import expanded
from xsp.nn.model import Model
from xsp.objectives.registry import objective_of


class DataPreparer:
    """Reads the datasets of a config with the tokenizer of its model. It needs no framework and no weights."""

    def __init__(self, config: Config, source: ModelSource, model: Model) -> None:
        self.config, self.vocabulary, self.objective = config, model.vocabulary, objective_of(config.objective)
        self.tokenizer = LazyTokenizer(partial(source.tokenizer, model))
        settings = source.settings(config.model.overrides)
        positions = (settings.text or settings).get("max_position_embeddings", settings.get("seq_length"))
        self.positions = positions if isinstance(positions, int) else None
        """The model's context length, if its config states one."""

    def all(self) -> PreparedData:
        """Return the training data together with the validation data."""
        validation = self.validation()  # It is smaller, so its errors come sooner.
        return with_validation(self.training(), validation)

    def training(self, **changes: Any) -> PreparedData:
        """Prepare `data.path`. `changes` replace keys of the `data` section."""
        return self._prepare(self.config.data.model_copy(update=changes), self.config.train.seed)

    def validation(self) -> PreparedData | None:
        """Prepare `data.eval_path`, after checking that the training data does not include its files."""
        if not (data := eval_config(self.config)):
            return None
        if not absent(self.config.data):
            reject_overlap(self.config.data, data)
        return self._prepare(data, 0)

    def _prepare(self, data: DataConfig, seed: int) -> PreparedData:
        return prepare(
            data,
            vocabulary=self.vocabulary,
            tokenizer=self.tokenizer,
            seed=seed,
            positions=self.positions,
            objective=self.objective,
        )


def with_validation(training: PreparedData, validation: PreparedData | None) -> PreparedData:
    """Add the packs and the warnings of `data.eval_path` to the training data."""
    if not validation:
        return training
    warnings = list(dict.fromkeys([*training.warnings, *validation.warnings]))
    return replace(training, eval_data=validation.dataset, warnings=warnings)


def eval_config(config: Config) -> DataConfig | None:
    """Return a data config that reads `data.eval_path`, or None if that is not set."""
    if config.data.eval_path:
        return config.data.model_copy(update={"path": config.data.eval_path, "shuffle": False})
    if config.train.eval_every and not config.data.eval_fraction:
        raise InputError(
            "train.eval_every is set, but data.eval_path is not, and neither is data.eval_fraction, so there is "
            "nothing to evaluate."
        )
    return None


def resolved_data(data: DataConfig) -> dict[str, Any]:
    """Return the keys of the `data` section that a run stores in resolved form."""

    def resolved(path: str | tuple[float | str, ...]) -> str | list[float | str]:
        if isinstance(path, str):
            return str(expanded(path))
        return [str(expanded(item)) if isinstance(item, str) else item for item in path]

    return {
        "path": resolved(data.path),
        "eval_path": data.eval_path and resolved(data.eval_path),
        # `auto` has accepted this data, and on such data `split` gives the same packs.
        "overlong": "split" if data.overlong == "auto" else data.overlong,
    }
