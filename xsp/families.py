"""The registry of model families, which builds a `Model` from a config.json, and each family's debug model."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xsp.api.discovery.registry import Registry
from xsp.hub.config.hf_config import FULL, SLIDING, HFConfig
from xsp.nn.init import NormalInit
from xsp.nn.model import Model

_FIRST_FAMILIES = {
    "chatglm.model": ["chatglm"],
    "deepseek_v3": ["deepseek_v3"],
    "llama": ["llama", "mistral"],
    "qwen": ["qwen2", "qwen3"],
    "qwen3_5": ["qwen3_5", "qwen3_5_text"],
    "qwen3_moe": ["qwen3_moe"],
}
# Users may have registered these model types themselves, so their plugins keep priority.
_LATER_FAMILIES = {
    "deepseek_v2": ["deepseek_v2"],
    "deepseek_v3": ["kimi_k2"],
    "gemma3": ["gemma3", "gemma3_text"],
    "glm4": ["glm4", "glm4_moe", "glm4_moe_lite"],
    "gpt_oss": ["gpt_oss"],
    "internlm3": ["internlm3"],
    "minimax_m2": ["minimax_m2"],
    "mixtral": ["mixtral"],
    "olmo3": ["olmo3"],
    "phi3": ["phi3"],
    "qwen2_moe": ["qwen2_moe"],
    "qwen3_5_moe": ["qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"],
    "qwen_vl": ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"],
    "seed_oss": ["seed_oss"],
}


def _entries(modules: Mapping[str, list[str]]) -> dict[str, str]:
    return {name: f"xsp_models.{module}:{name}" for module, names in modules.items() for name in names}


_BUILTIN = dict(sorted((_entries(_FIRST_FAMILIES) | _entries(_LATER_FAMILIES)).items()))
FAMILIES = Registry("model family", "xsp.models", "models", _BUILTIN, _entries(_LATER_FAMILIES))
"""The model families, by `model_type`. Each is a function from `HFConfig` to `Model`."""

Family = Callable[[HFConfig], Model]

# head_dim is 64 so that fused kernels accept it. The weights are large enough to make attention far from uniform.
DEBUG_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,
}


@dataclass(frozen=True)
class DebugConfig:
    """What a family's debug model needs in addition to `DEBUG_SIZES`, so that it runs all code and exposes bugs."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Entries for config.json."""
    init: Mapping[str, NormalInit] = field(default_factory=dict)
    """Initial values that replace the family's own. Each key is matched against the end of a weight's name."""
    parallel: Mapping[str, int] = field(default_factory=dict)
    """The `tp`, `pp` or `zero` to use on several ranks. The remaining ranks go to sp."""


def debug_config(
    *,
    init: Mapping[str, NormalInit] | None = None,
    first_values: Mapping[str, NormalInit] | None = None,
    parallel: Mapping[str, int] | None = None,
    **settings: Any,
) -> Callable[[Family], Family]:
    """Return a decorator that attaches a `DebugConfig` to a family. `first_values` is the released name of `init`.

    Do not change the values of a released family: users compare against parity records that were made with them.
    """

    def attach(family: Family) -> Family:
        vars(family)["debug_config"] = DebugConfig(settings, {**(first_values or {}), **(init or {})}, parallel or {})
        return family

    return attach


def debug_config_of(model_type: str) -> DebugConfig:
    return getattr(FAMILIES.load(model_type), "debug_config", DebugConfig())


def debug_hf_config(model_type: str) -> dict[str, Any]:
    """Return the config.json of a family's debug model."""
    return {"model_type": model_type, **DEBUG_SIZES, **debug_config_of(model_type).settings}


def build_model(settings: HFConfig) -> Model:
    """Build the model that a config describes, and reject the settings that its family does not support."""
    if settings.model_type not in (known := FAMILIES.names()):
        raise settings.refuse("model_type", f"xsp trains {', '.join(known)}. {_nearest_route(settings, known)}")
    model: Model = FAMILIES.load(settings.model_type)(settings)
    settings.finish()
    return model


def _nearest_route(settings: HFConfig, known: Sequence[str]) -> str:
    """Say how to train a model type that has no family."""
    similar = difflib.get_close_matches(settings.model_type, known, n=1, cutoff=0.7)
    start = f", starting from that of {similar[0]}" if similar else ""
    own = f"write a family for it{start}, which is one short file (docs/extending.md)"
    if obstacle := _adapter_obstacle(settings):
        return f"To train this one, {own}. xsp's transformers adapter cannot split a model with {obstacle}"
    return (
        "To train this one, try xsp's transformers adapter, which adds sequence parallelism to your own training loop "
        f"and checks whether the model allows it (docs/transformers.md). For xsp train, {own}"
    )


def _adapter_obstacle(settings: HFConfig) -> str:
    """Return a feature in the config that the transformers adapter would reject, or an empty string."""
    values = settings.values | (settings.text.values if settings.text else {})
    if str(values.get("architectures")).count("ForMaskedLM"):
        return "bidirectional attention"
    kinds = values.get("layer_types") or values.get("layers_block_type")
    if other := [kind for kind in kinds if kind not in (FULL, SLIDING, "attention")] if isinstance(kinds, list) else []:
        return f"{other[0]} layers"
    keys = ("is_encoder_decoder", "attn_logit_softcapping", "attention_chunk_size", "index_topk", "alibi")
    recurrent = ("mamba_", "ssm_", "conv_", "linear_attn_", "state_size")
    return next((key for key, value in values.items() if value and (key in keys or key.startswith(recurrent))), "")
