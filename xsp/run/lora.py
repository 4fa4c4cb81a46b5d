"""Resolution of the `lora` config section, and of the adapter that it may name, into a model with LoRA."""

import math

from xsp.config.schema import LoraConfig
from xsp.errors import InputError
from xsp.hub.peft.adapter import PeftAdapter, open_adapter
from xsp.hub.peft.naming import targets_for
from xsp.nn.lora.injection import LoraSpec, apply_lora
from xsp.nn.lora.whole_modules import is_inside, whole_modules
from xsp.nn.model import Model


def lora_of(config: LoraConfig) -> LoraSpec:
    return LoraSpec(**{key: value for key, value in vars(config).items() if key != "path"})


def with_lora(model: Model, config: LoraConfig) -> Model:
    """Apply LoRA to `model`, if it is enabled. `config` must be a result of `resolve_lora`."""
    return apply_lora(model, lora_of(config)) if config.rank else model


def resolve_lora(config: LoraConfig, model: Model, *, resized: bool = False) -> tuple[LoraConfig, PeftAdapter | None]:
    """Return the effective LoRA config, and the adapter to start from, if any.

    `config.model_fields_set` must still contain only the keys that the user set. `resized` says that `model` has
    another vocabulary size than its stored weights.
    """
    if config.path is not None:
        adapter = open_adapter(config.path, model, resized=resized)
        ranks, alphas = adapter.patterns(model)
        stored = LoraConfig(
            rank=adapter.options.rank,
            alpha=adapter.options.alpha,
            dropout=config.dropout,
            targets=targets_for(adapter.modules, model),
            path=adapter.name,
            also_train=adapter.options.modules_to_save,
            rank_pattern=ranks,
            alpha_pattern=alphas,
        )
        adapter.check(with_lora(model, stored))
        _reject_conflicts(config, stored, adapter, model)
        also_train = tuple(dict.fromkeys([*stored.also_train, *config.also_train]))
        return stored.model_copy(update={"also_train": also_train}), adapter
    if config.rank:
        return config, None
    # An explicit lora.rank=0 may turn off the LoRA of a config file. But with no rank at all, the other LoRA keys would
    # be ignored, and the run would silently train every weight.
    if "rank" not in config.model_fields_set and (given := config.model_fields_set - {"path"}):
        raise InputError(f"lora.{min(given)} is set, but lora.rank is not. Set it, or set 0 for no LoRA.")
    return LoraConfig(), None


def _reject_conflicts(config: LoraConfig, stored: LoraConfig, adapter: PeftAdapter, model: Model) -> None:
    given, conflicts = config.model_fields_set, []
    if "rank" in given and config.rank != stored.rank:
        conflicts.append(f"- lora.rank is {config.rank}, and the adapter's is {stored.rank}")
    if "alpha" in given and not any(
        math.isclose(config.alpha, alpha) for alpha in (stored.alpha, adapter.options.written.alpha)
    ):
        conflicts.append(f"- lora.alpha is {config.alpha:g}, and the adapter's is {adapter.options.written.alpha:g}")
    for key in given & {"rank_pattern", "alpha_pattern"}:
        if getattr(config, key) != getattr(stored, key):
            conflicts.append(f"- lora.{key} is {getattr(config, key)}, and the adapter's is {getattr(stored, key)}")
    if "targets" in given:
        wanted = LoraSpec(stored.rank, stored.alpha, targets=config.targets, also_train=stored.also_train)
        chosen = set(apply_lora(model, wanted).adapted)
        if module := min(chosen - adapter.modules, default=None):
            conflicts.append(f"- lora.targets matches {module}, which the adapter lacks")
        elif module := min(adapter.modules - chosen, default=None):
            conflicts.append(f"- lora.targets leaves out {module}, which the adapter has")
    whole = whole_modules(config.also_train, model)
    if module := min((module for module in adapter.modules if is_inside(f"{module}.weight", whole)), default=None):
        conflicts.append(f"- lora.also_train includes {module}, for which the adapter has LoRA factors")
    if conflicts:
        heading = f"The adapter {adapter.name} has its own rank, alpha and targets:"
        raise InputError("\n".join([heading, *conflicts, "Leave those keys out."]))
