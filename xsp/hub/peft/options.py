"""Reading, validation and writing of PEFT's adapter_config.json."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from xsp.errors import InputError
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.peft.experts import adapted_stacks, zero_factors
from xsp.hub.peft.naming import peft_name, peft_target, targets_for, with_expert_wildcard
from xsp.hub.source import ModelSource
from xsp.nn.lora.injection import LoraSpec
from xsp.nn.model import Model
from xsp.nn.router import Router
from xsp.nn.score_head import SCORE

MERGE_ADVICE = "Merge the adapter with PEFT, and set model.path to the result"

# Any other option is rejected if it is enabled, so that options from future PEFT versions are not silently ignored.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "lora_dropout", "modules_to_save", "ensure_weight_tying"),
    *("rank_pattern", "alpha_pattern"),
    # The stored factors already show which modules these options selected.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    # These have no effect on their own, or none on a linear layer.
    *("megatron_core", "qalora_group_size", "eva_config", "fan_in_fan_out"),
    # ms-swift records its training settings in these.
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_HARMLESS: Mapping[str, tuple[object, ...]] = {
    "bias": ("none",),
    # Other initializations change the base model's weights, or freeze a factor.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}


class AdapterOptions(NamedTuple):
    """The settings that xsp takes from an adapter_config.json."""

    written: LoraSpec
    """The rank, the alpha and their patterns, as the file has them."""
    rslora: bool
    modules_to_save: tuple[str, ...]
    keeps_ties: bool
    """PEFT's `ensure_weight_tying`. Without it, each saved module has its own copy of a tied weight."""

    @property
    def rank(self) -> int:
        return self.written.rank

    @property
    def alpha(self) -> float:
        """The alpha for which the scale is `alpha / rank`. Under rsLoRA it differs from the written one."""
        return self._effective(self.rank, self.written.alpha)

    def rank_and_alpha(self, target: str) -> tuple[int, float]:
        """Return `rank` and `alpha` for one module or stacked weight."""
        rank, alpha = self.written.rank_and_alpha(target)
        return rank, self._effective(rank, alpha)

    def _effective(self, rank: int, alpha: float) -> float:
        return alpha * math.sqrt(rank) if self.rslora else alpha


def read_options(values: Mapping[str, Any], origin: str, model: Model) -> AdapterOptions:
    """Validate the content of an adapter_config.json."""
    options = HFConfig(values, origin)
    if options.get("peft_type") != "LORA":
        raise options.refuse("peft_type", 'xsp reads only "LORA"')
    harmless = {**_HARMLESS, "task_type": ("CAUSAL_LM", _task_type(model))}
    unsupported = [
        f"{name} is {json.dumps(value, ensure_ascii=False)[:100]}"
        for name, value in values.items()
        if name not in _UNDERSTOOD and value and value not in harmless.get(name, ())
    ]
    if unsupported:
        raise InputError(
            f"{origin} uses options that xsp's LoRA does not support: {'; '.join(unsupported)}. {MERGE_ADVICE}."
        )
    # The defaults are PEFT's.
    rank, alpha = options.size("r", 8), options.above("lora_alpha", 0, 8)
    ranks, alphas = (_patterns(options, name) for name in ("rank_pattern", "alpha_pattern"))
    written = LoraSpec(
        rank,
        alpha,
        rank_pattern={key: ranks.size(key) for key in ranks.values},
        alpha_pattern={key: alphas.above(key, 0) for key in alphas.values},
    )
    rslora, saved = options.flag("use_rslora", False), options.get("modules_to_save", [])
    if not isinstance(saved, list) or not all(isinstance(name, str) for name in saved):
        raise options.refuse("modules_to_save", "it must be a list of module names")
    if options.get("task_type") == "SEQ_CLS":  # PEFT adds both names that a classifier's head may have.
        saved = [name for name in dict.fromkeys([*saved, SCORE]) if name != "classifier"]
    return AdapterOptions(written, rslora, tuple(saved), options.flag("ensure_weight_tying", False))


def _task_type(model: Model) -> str:
    return "SEQ_CLS" if model.head.name == SCORE else "CAUSAL_LM"


def _patterns(options: HFConfig, name: str) -> HFConfig:
    if not isinstance(options.get(name, {}), dict):
        raise options.refuse(name, "it must be a mapping")
    return HFConfig(options.get(name, {}), f"{options.origin}: {name}")


def options_of(
    lora: LoraSpec, model: Model, config: Mapping[str, Any], base: ModelSource | None, *, overridden: bool
) -> dict[str, Any]:
    """Return the adapter_config.json of an export. It has no option that the adapter does not need.

    `base` is None if the run started from random weights.
    """
    repository = base and base.repository
    stacks, adapted = adapted_stacks(model, lora.has_patterns), set(model.adapted)
    layers = (layer for block in model.layers for layer in block.layers())
    routers = [layer for layer in layers if isinstance(layer, Router) and layer.adapter]
    adapted -= {*(router.name for router in routers), *(module for *_, each in stacks for module in each.modules)}
    # With stacks, PEFT would apply short names to the experts too, and change their rank.
    targets = targets_for([*adapted, *zero_factors(model)], model, complete=not (overridden or stacks))
    parameters = [*(name for _, name, _ in stacks), *(router.weight.name for router in routers)]
    optional = {
        "target_parameters": [peft_name(name, model, config) for name in parameters],
        "rank_pattern": dict(lora.rank_pattern),
        "alpha_pattern": dict(lora.alpha_pattern),
    }
    whole: dict[str, Any] = {key: value for key, value in optional.items() if value}
    # PEFT cannot load the factors of experts or routers if dropout is set.
    no_dropout = parameters or any(with_expert_wildcard(name) != name for name in adapted)
    if model.also_trained:
        # Short names such as `norm` could also match in a vision tower, and PEFT fails on a module that is not stored.
        whole["modules_to_save"] = [peft_name(f"{name}.", model, config)[:-1] for name in model.also_trained]
    if any(name in model.trained_shapes for name in model.tied.values()):
        whole["ensure_weight_tying"] = True
    return whole | {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": base and (repository.name if repository else str(base.config_file.parent)),
        "revision": repository.revision if repository else None,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "lora_dropout": 0.0 if no_dropout else lora.dropout,
        "target_modules": [peft_target(peft_name(name, model, config)) for name in targets],
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
    }
