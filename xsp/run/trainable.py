"""The model that a config trains: the base model with its new tokens, and with LoRA or `model.freeze` applied."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from xsp.config.schema import Config
from xsp.errors import InputError
from xsp.families import build_model
from xsp.formatting import abridged, counted
from xsp.hub.peft.adapter import PeftAdapter
from xsp.hub.peft.vocabulary import AdapterVocabulary
from xsp.hub.source import ModelSource, customized, locate
from xsp.nn.freeze import freeze
from xsp.nn.lora.whole_modules import is_inside, modules_named, whole_modules
from xsp.nn.model import Model
from xsp.nn.score_head import CLASSIFIER, SCORE, with_score_head
from xsp.objectives.registry import objective_of, with_defaults
from xsp.run.lora import resolve_lora, with_lora
from xsp.run.teacher import tokenizer_warnings

_MAX_LISTED = 5


@dataclass(frozen=True)
class TrainableModel:
    """The validated `model` and `lora` sections of a config. Building it reads no weights of the base model."""

    config: Config
    """The config, with the settings that the adapter at `lora.path` implies."""
    source: ModelSource
    model: Model
    adapter: PeftAdapter | None
    warnings: list[str]

    @classmethod
    def of(cls, config: Config) -> "TrainableModel":
        config = config.model_copy(update={"objective": with_defaults(config.objective)})
        config, source, warnings = _fit_to_adapter(config, locate(config.model.path))
        base = build_base(source, config)
        if source.added_tokens or source.chat_template:
            source.tokenizer(base)  # This rejects a family that has its own tokenizer.
        lora, adapter = resolve_lora(config.lora, base, resized=source.is_resized_for(base))
        if lora.rank and base.new and not is_inside(base.new[0], whole_modules(lora.also_train, base)):
            lora = lora.model_copy(update={"also_train": (*lora.also_train, SCORE)})
        config = config.model_copy(update={"lora": lora})
        model = with_trainable(base, config)
        warnings += [*_tie_warnings(config, base), *_token_warnings(source, model)]
        if teacher := objective_of(config.objective).teacher_path:
            warnings += tokenizer_warnings(teacher, source)
        return cls(config, source, model, adapter, warnings)


def build_base(source: ModelSource, config: Config) -> Model:
    """Build the model without LoRA, with the head that the objective needs."""
    settings, has_score = source.settings(config.model.overrides), objective_of(config.objective).head == SCORE
    if CLASSIFIER in str(settings.values.get("architectures")):
        if not has_score:
            raise settings.refuse("architectures", "xsp trains a classifier only with objective.name=reward")
        del settings.values["architectures"]
    return with_score_head(build_model(settings)) if has_score else build_model(settings)


def with_trainable(model: Model, config: Config) -> Model:
    """Apply LoRA or `model.freeze` to `model`. `config.lora` must be a result of `resolve_lora`."""
    if config.lora.rank and config.model.freeze:
        raise InputError(
            "model.freeze is set, but LoRA already freezes the base model. Choose what to train with lora.targets and "
            "lora.also_train."
        )
    return replace(freeze(with_lora(model, config.lora), config.model.freeze), seq_len=config.data.seq_len)


def describe_parameters(model: Model) -> str:
    """Describe the model's size, such as "1,000 parameters, of which 400 are trainable". LoRA has its own line."""
    frozen = not model.adapted and model.trainable_count < model.parameter_count
    return counted(model.parameter_count, "parameter") + f", of which {model.trainable_count:,} are trainable" * frozen


def _fit_to_adapter(config: Config, stored: ModelSource) -> tuple[Config, ModelSource, list[str]]:
    """Give the model the tokens, the vocabulary size and the untied LM head that the adapter was trained with."""
    section, warnings = config.model, []
    if config.lora.path is None:
        return config, customized(stored, section), []
    needs = AdapterVocabulary.of(config.lora.path, stored, build_base(stored, config))
    if needs.rows:
        tokens = tuple(dict.fromkeys([*needs.tokens.values(), *section.add_tokens]))
        section = section.model_copy(update={"add_tokens": tokens})
    elif missing := [token for token in needs.tokens.values() if token not in section.add_tokens]:
        warnings.append(
            f"The adapter's tokenizer has {abridged(missing, _MAX_LISTED)}, which the model's lacks. To use them, "
            "list them in model.add_tokens."
        )
    source = customized(stored, section)
    if needs.rows and needs.tokens:
        needs.check_ids(source)
    if needs.template and not source.chat_template and not _has_template(source, needs.template):
        warnings.append(
            "The adapter has another chat template than the model, and this job uses the model's. To keep the "
            f"adapter's, set model.chat_template={needs.template}."
        )
    implied: dict[str, object] = {"tie_word_embeddings": False} if needs.untied else {}
    if needs.rows and max(needs.rows, source.min_vocabulary) != max(source.vocabulary or 0, source.min_vocabulary):
        implied["vocab_size"] = max(needs.rows, source.min_vocabulary)
    section = section.model_copy(update={"overrides": implied | section.overrides})
    return config.model_copy(update={"model": section}), source, warnings


def _has_template(source: ModelSource, template: Path) -> bool:
    own = source.hf_tokenizer().template_text if source.file("tokenizer.json") else ""
    return own.encode().split() == template.read_bytes().split()


def _tie_warnings(config: Config, base: Model) -> Iterator[str]:
    named = {module for modules in modules_named(config.lora.also_train, base).values() for module in modules}
    for head, table in base.tied.items():
        if is_inside(head, named) != is_inside(table, named) and not config.lora.path:
            yield (
                f"{head} is tied to {table}, so lora.also_train trains both. To train only one, set "
                "model.overrides.tie_word_embeddings=false."
            )


def _token_warnings(source: ModelSource, model: Model) -> Iterator[str]:
    frozen = [
        name.removesuffix(".weight")
        for name in model.tables
        if model.tied.get(name, name) not in model.trained_shapes and name.removesuffix(".weight") not in model.adapted
    ]
    if source.added_tokens and frozen:
        names = ",".join(name.rpartition(".")[2] for name in frozen)
        remedy = (
            f"add {names} to lora.also_train" if model.adapted else "change model.freeze so that it leaves them out"
        )
        yield (
            f"The rows of model.add_tokens in {' and '.join(frozen)} are frozen and cannot learn. To train them, "
            f"{remedy}."
        )
