"""PEFT's names for an adapter's files and modules, and its `target_modules`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from xsp.nn.model import Model, replace_prefix
from xsp.nn.parameter import EXPERT_WILDCARD

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def with_expert_wildcard(name: str) -> str:
    """Replace the expert's number in a module name with a wildcard, so that it matches all experts of the layer."""
    return _NUMBER.sub(EXPERT_WILDCARD, name)


def peft_target(target: str) -> str:
    """Remove the expert wildcard. PEFT addresses stacked experts by the module name without the expert's number."""
    return target.replace(f".{EXPERT_WILDCARD}.", ".")


def factor_shapes(modules: Iterable[str], model: Model, rank: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for module in modules:
        outputs, inputs = model.shapes[f"{module}.weight"]
        shapes |= {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
    return shapes


def by_layer_and_kind(factors: Iterable[str]) -> Iterable[list[str]]:
    """Group the experts' factor names by layer and projection. Each group is adapted completely or not at all."""
    groups: dict[str, list[str]] = {}
    for name in filter(_NUMBER.search, factors):
        groups.setdefault(with_expert_wildcard(name).rsplit(".", 2)[0], []).append(name)
    return groups.values()


def checkpoint_names(name: str, model: Model) -> set[str]:
    """Return the names that the checkpoint may have for a tensor of one of transformers' classes."""
    multimodal = replace_prefix(name, {text: nested for nested, text in model.text_only_prefixes.items()})
    return {name, multimodal, model.own_name(name), model.own_name(multimodal)}


def peft_name(name: str, model: Model, config: Mapping[str, Any]) -> str:
    """Return a module's name in the transformers class that `config` selects."""
    causal = any(str(kind).endswith("ForCausalLM") for kind in config.get("architectures") or ())
    multimodal = "text_config" in config or "vision_config" in config
    return model.module_name(name) if multimodal and not causal else model.text_only_name(name)


def modules_of(model: Model) -> set[str]:
    return {name.removesuffix(".weight") for name in (*model.shapes, *model.tied) if name.endswith(".weight")}


def targets_for(adapted: Collection[str], model: Model, *, complete: bool = True) -> tuple[str, ...]:
    """Return `target_modules` that PEFT's suffix matching resolves to exactly the `adapted` modules.

    Short names such as `q_proj` are used only if `model` is the `complete` model that PEFT will load. Full names match
    nothing in a vision tower. They also make PEFT fail on the wrong model class, where short names would silently give
    an adapter of zeros. The experts of a layer share one full name, as in `lora.targets`.
    """
    leaves, nested = {_leaf(name) for name in adapted}, tuple(model.text_only_prefixes)
    exact = {name for name in modules_of(model) if _leaf(name) in leaves} == set(adapted)
    if exact and complete and not any(model.module_name(name).startswith(nested) for name in adapted):
        return tuple(sorted(leaves))
    return tuple(sorted(set(map(with_expert_wildcard, adapted))))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
