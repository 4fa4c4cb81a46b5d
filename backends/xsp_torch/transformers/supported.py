"""Checks of a model's class and config that reject kinds of model that cannot be sequence-parallel."""

from typing import Any

from transformers import PreTrainedModel

from xsp.errors import InputError

_SETTINGS = {
    "is_encoder_decoder": "Only decoder-only models are supported.",
    "layerdrop": "Ranks that skip different layers would wait for each other. Set it to 0.",
    "attn_temperature_tuning": "It scales queries by their index on the rank, and not by position_ids.",
}
_ADAPTER_SETTINGS = ("is_prompt_learning", "alora_invocation_tokens")


def language_model(model: Any) -> Any:
    """Return the causal language model, without any PEFT wrapper. Raise `InputError` if it is unsupported."""
    name = type(model).__name__
    by_peft = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    if not (by_peft or isinstance(model, PreTrainedModel)):
        raise InputError(
            f"sequence_parallel accepts a transformers or PEFT model, and {name} is neither. Leave out "
            "DistributedDataParallel and FSDP1, and compile only single layers. fully_shard (FSDP2) works."
        )
    base = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    name = type(base).__name__
    if model._compiled_call_impl or base._compiled_call_impl:
        raise InputError(
            f"{name} does not support sequence parallelism, because it is compiled as a whole. "
            "Compile its layers instead."
        )
    if not base.can_generate() or base.get_output_embeddings() is None:
        raise InputError(
            f"{name} does not support sequence parallelism, because it is not a causal language model. "
            "Use AutoModelForCausalLM."
        )
    for key, why in _SETTINGS.items():
        if value := getattr(base.config, key, None) or getattr(base.config.get_text_config(), key, None):
            raise InputError(
                f"{name} does not support sequence parallelism, because its config has {key}={value}. {why}"
            )
    for adapter in getattr(model, "peft_config", {}).values():
        if any(getattr(adapter, key, None) for key in _ADAPTER_SETTINGS):
            raise InputError(
                f"{name} does not support sequence parallelism, because its adapter ({type(adapter).__name__}) "
                "adds or looks for tokens in the whole sequence. LoRA works."
            )
    return base
