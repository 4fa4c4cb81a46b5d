"""The mapping from the keys of a PEFT adapter's file to the model's names for LoRA factors and whole tensors."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from xsp.errors import InputError
from xsp.formatting import abridged
from xsp.hub.peft.experts import INNER, factor_places
from xsp.hub.peft.naming import PREFIX, by_layer_and_kind, checkpoint_names, modules_of
from xsp.hub.weights.reader import WeightReader
from xsp.nn.experts import DOWN, GATE_UP, Experts, experts_of
from xsp.nn.lora.whole_modules import is_inside
from xsp.nn.model import Model

# `default` is the adapter's name, which a state dict keeps and save_pretrained removes.
_FACTOR = re.compile(r"(?P<module>.+)\.(?P<part>lora_A|lora_B)(\.default)?\.weight")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_MAX_LISTED = 3


class FactorLocation(NamedTuple):
    """The key under which a factor is stored. If that tensor stacks several experts, `part` is the factor's slice."""

    key: str
    part: tuple[slice, ...] = ()
    repeats: tuple[int, int] = (1, 1)
    """How many factors the tensor has along each axis."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0] * self.repeats[0], shape[1] * self.repeats[1]


@dataclass
class AdapterKeys:
    """Where an adapter's file stores each tensor. All mappings are keyed by the tensor's name in the model."""

    factors: dict[str, FactorLocation] = field(default_factory=dict)
    whole: dict[str, str] = field(default_factory=dict)
    """The tensors that replace the base model's: those of `modules_to_save`, and resized embeddings."""
    copies: dict[str, str] = field(default_factory=dict)
    """The tensors that must equal a weight that the model already has. PEFT saves an adapted LM head's, for example."""
    modules: dict[str, str] = field(default_factory=dict)
    """Maps each adapted module to the name of PEFT's target, which for a stacked expert is the stack."""


def base_tensors(weights: WeightReader, model: Model) -> dict[str, str]:
    """Return the model's name for each key of the file that holds a tensor of the base model."""
    names = {model.text_only_name(name): name for name in (*model.shapes, *model.tied)}
    plain = {key: model.text_only_name(_WRAPPER.sub("", key.removeprefix(PREFIX))) for key in weights.shapes}
    return {key: names[name] for key, name in plain.items() if name in names}


def assign_keys(
    weights: WeightReader, model: Model, saved: Collection[str], origin: str, *, resized: bool
) -> AdapterKeys:
    """Map every key of the file. `saved` has the modules that the adapter trains in full."""
    modules = {model.text_only_name(module): module for module in modules_of(model)}
    stacks = {model.text_only_name(experts.name): experts for experts in experts_of(model)}
    tensors, keys, unknown = base_tensors(weights, model), AdapterKeys(), []
    for key in weights.shapes:
        found = _FACTOR.fullmatch(key.removeprefix(PREFIX))
        if name := tensors.get(key):
            is_table = name in model.tables
            if is_inside(name, saved) or (is_table and resized):
                if keys.whole.setdefault(model.tied.get(name, name), key) != key:
                    keys.copies[name] = key
            elif is_table or ".base_layer." in key:
                keys.copies[name] = key
            else:
                unknown.append(key.removeprefix(PREFIX))
        elif found and (module := modules.get(model.text_only_name(found["module"]))):
            keys.factors[f"{module}.{found['part']}.weight"], keys.modules[module] = (
                FactorLocation(key),
                found["module"],
            )
        elif found and (experts := stacks.get(model.text_only_name(found["module"].removesuffix(INNER)))):
            _assign_stack(keys, key, found["module"], experts, weights)
        elif not _can_ignore(key, weights, model):
            unknown.append(key.removeprefix(PREFIX))
    if unknown:
        raise InputError(f"{origin} holds {abridged(sorted(unknown), _MAX_LISTED)}: {_why_unknown(unknown)}.")
    for name in _zero_factors(keys.factors, weights):
        del keys.factors[name]
        keys.modules.pop(name.rsplit(".", 2)[0], None)
    return keys


def _assign_stack(keys: AdapterKeys, key: str, module: str, experts: Experts, weights: WeightReader) -> None:
    """Map the pair of stacked factors that `key` is one of. Their shapes show which stack they belong to."""
    pair = key.replace(".lora_B.", ".lora_A."), key.replace(".lora_A.", ".lora_B.")
    a_shape, b_shape = ((*weights.shapes.get(each, ()), 0, 0) for each in pair)
    _, inner, width = experts.gate.matrices[0].shape
    is_gate_up = module.endswith(INNER) or (b_shape[0], a_shape[1]) == (2 * inner, width)
    label, lora = (GATE_UP, experts.gate_up) if is_gate_up else (DOWN, experts.down)
    for name, place in factor_places(experts, lora, a_shape[0] // experts.count, pair):
        repeats = (experts.count, 1) if place.stack == pair[0] else (len(lora.matrices), experts.count)
        keys.factors[name] = FactorLocation(place.stack, cast(tuple[slice, ...], place.position), repeats)
    keys.modules |= dict.fromkeys(lora.modules, f"{module.removesuffix(INNER)}.{label}")


def _why_unknown(keys: Sequence[str]) -> str:
    if any(".lora_embedding_" in key for key in keys):
        return "xsp does not adapt embeddings"
    return "they are neither LoRA factors nor modules_to_save of a layer that xsp trains in this model"


def _zero_factors(locations: Mapping[str, FactorLocation], weights: WeightReader) -> list[str]:
    """Return the separate experts' factor pairs that are all zero.

    They add nothing and get no gradient. xsp writes them only because PEFT needs them: see `zero_factors`.
    """
    groups = by_layer_and_kind(name for name, location in locations.items() if not location.part)
    return [name for names in groups if not any(weights.read(locations[n].key).any() for n in names) for name in names]


def _can_ignore(key: str, weights: WeightReader, model: Model) -> bool:
    """Return whether a tensor that has no place in the model can be ignored without changing the result."""
    name = key.removeprefix(PREFIX)
    if ".original_module." in name:  # PEFT uses it only while the adapter is disabled.
        return True
    if model.is_passthrough(model.own_name(name)):
        # PEFT's all-linear also adapts a vision tower. Training on text leaves its lora_B at zero.
        lora_b = key.replace(".lora_A.", ".lora_B.")
        return ".lora_B." in lora_b and lora_b in weights.shapes and not weights.read(lora_b).any()
    # The tensor may belong to a layer that model.overrides removed, under its text-only or its multimodal name.
    return any(map(model.is_ignored, checkpoint_names(name, model)))
