"""The config.json settings that change what a model computes. Each is rejected unless the family reads it.

All other keys are accepted. transformers ignores them too, and many checkpoints contain notes from other tools.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xsp.hub.weights.fp8 import block_of


class Rule(NamedTuple):
    """The reason to reject a setting, and a test `harmless(value, config)` for non-null values that have no effect."""

    harmless: Callable[[Any, Mapping[str, Any]], bool]
    why: str


def _off(value: Any, config: Mapping[str, Any]) -> bool:
    return not value


def _one_of(*neutral: Any) -> Callable[[Any, Mapping[str, Any]], bool]:
    return lambda value, config: value in neutral


def _causal_lm(names: Any, config: Mapping[str, Any]) -> bool:
    return isinstance(names, list) and (not names or any(str(name).endswith("ForCausalLM") for name in names))


def _no_model_code(classes: Any, config: Mapping[str, Any]) -> bool:
    return isinstance(classes, dict) and not {"AutoConfig", "AutoModel", "AutoModelForCausalLM"} & classes.keys()


def _plain_or_block_fp8(quantization: Any, config: Mapping[str, Any]) -> bool:
    return not quantization or block_of(quantization) is not None


def _window_disabled(window: Any, config: Mapping[str, Any]) -> bool:
    return config.get("use_sliding_window") is False


def _uniform_layers(kinds: Any, config: Mapping[str, Any]) -> bool:
    windowed = config.get("sliding_window") is not None and config.get("use_sliding_window") is not False
    expected = "sliding_attention" if windowed else "full_attention"
    return isinstance(kinds, list) and all(kind == expected for kind in kinds)


def _plain_head_dim(size: Any, config: Mapping[str, Any]) -> bool:
    heads = config.get("num_attention_heads")
    return isinstance(size, int) and isinstance(heads, int) and size * heads == config.get("hidden_size")


def _every_layer_rotates(flags: Any, config: Mapping[str, Any]) -> bool:
    return isinstance(flags, list) and all(flags)


def _each(names: str, harmless: Callable[[Any, Mapping[str, Any]], bool], why: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(harmless, why))


RULES: Mapping[str, Rule] = {
    **_each("architectures", _causal_lm, "xsp trains causal language models only"),
    **_each(
        "auto_map",
        _no_model_code,
        "the model comes with its own code, which xsp never runs. If that code computes the same as the class in "
        "transformers, set model.overrides.auto_map=null",
    ),
    **_each(
        "quantization_config",
        _plain_or_block_fp8,
        "the only supported quantization is fp8 in e4m3, with a weight_block_size of two integers, and gpt-oss's "
        "mxfp4. Use the unquantized checkpoint",
    ),
    **_each(
        "quantization compression_config",
        _off,
        "quantized weights cannot be trained. Use the unquantized checkpoint",
    ),
    **_each("transformers_weights", _off, "weights are read from model.safetensors or its index only"),
    **_each(
        "attention_dropout attention_probs_dropout_prob attn_pdrop dropout embd_pdrop embedding_dropout "
        "hidden_dropout hidden_dropout_prob layerdrop mlp_dropout resid_pdrop residual_dropout",
        _off,
        "dropout is not supported. Set it to 0 in model.overrides to train without it",
    ),
    **_each(
        "attn_logit_softcapping final_logit_softcapping logits_soft_cap clip_qkv",
        _off,
        "capping scores or logits is not supported",
    ),
    **_each(
        "attention_multiplier query_pre_attn_scalar scale_depth dim_model_base use_logn_attn llama_4_scaling "
        "attn_temperature_tuning",
        _off,
        "this scaling is not supported",
    ),
    **_each(
        "embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb",
        _one_of(1),
        "this scaling is not supported",
    ),
    **_each(
        "rope_interleaved rope_interleave rope_traditional", _off, "interleaved RoPE is not supported in this family"
    ),
    **_each("partial_rotary_factor rotary_pct", _one_of(1), "this family has no partial RoPE"),
    **_each("no_rope_layers", _every_layer_rotates, "layers without RoPE are not supported"),
    **_each(
        "alibi use_alibi use_dynamic_ntk use_mrope rope_local_base_freq",
        _off,
        "this position encoding is not supported",
    ),
    **_each("router_jitter_noise", _off, "noise in the router is not supported. Set it to 0 in model.overrides"),
    **_each("is_causal causal", _one_of(True), "attention is always causal"),
    **_each(
        "use_bidirectional_attention bidirectional is_bidirectional is_encoder_decoder add_cross_attention",
        _off,
        "xsp trains only causal decoder-only models",
    ),
    **_each("dual_chunk_attention_config attention_chunk_size", _off, "chunked attention is not supported"),
    **_each("sliding_window", _window_disabled, "this family has no sliding window"),
    **_each("use_sliding_window", _off, "this family does not have this option"),
    **_each(
        "sliding_window_pattern interleaved_sliding_window per_layer_config pruned_heads",
        _off,
        "this family's layers are all identical",
    ),
    **_each("layer_types", _uniform_layers, "this family's layers all have the same attention"),
    **_each("head_dim", _plain_head_dim, "in this family it must be hidden_size / num_attention_heads"),
    **_each("hidden_act", _one_of("silu", "swish"), "only silu is supported"),
    **_each("attention_bias mlp_bias lm_head_bias", _off, "this family's biases are not configurable"),
    **_each("qk_layernorm qk_norm use_qk_norm", _off, "this family's Q and K norms are not configurable"),
    **_each("num_experts num_local_experts n_routed_experts", _one_of(0, 1), "this family has no experts"),
}
