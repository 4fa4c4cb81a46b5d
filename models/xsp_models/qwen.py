"""Qwen2 (which includes Qwen1.5) and Qwen3: Llama-style decoders with optional sliding-window attention per layer."""

from dataclasses import replace
from typing import Any

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.model import Model
from xsp.nn.self_attention import AttentionSpec
from xsp_models.common import dense_decoder, read_attention, read_eps, with_windows


@debug_config(num_attention_heads=3, num_key_value_heads=1, tie_word_embeddings=True)
def qwen2(settings: HFConfig) -> Model:
    return dense_decoder(settings, qwen_layers(settings, qwen2_attention(settings)))


@debug_config(use_sliding_window=True, sliding_window=40, max_window_layers=1)
def qwen3(settings: HFConfig) -> Model:
    return dense_decoder(settings, qwen_layers(settings, qwen3_attention(settings, kv_heads=32, dim=128)))


def qwen2_attention(settings: HFConfig, **rotary: Any) -> AttentionSpec:
    settings.get("attention_bias")  # Some checkpoints set this key, but Qwen2's biases are fixed.
    return replace(read_attention(settings, kv_heads=32, **rotary), qkv_bias=True)


def qwen3_attention(settings: HFConfig, **options: Any) -> AttentionSpec:
    """Read attention with a norm on each query and key head. `options` go to `read_attention`."""
    bias = settings.flag("attention_bias", False)
    return replace(read_attention(settings, **options), qkv_bias=bias, out_bias=bias, qk_norm_eps=read_eps(settings))


def qwen_layers(settings: HFConfig, spec: AttentionSpec) -> list[AttentionSpec]:
    """Return each layer's spec. With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    full, enabled = settings.number("max_window_layers", 28), settings.flag("use_sliding_window", False)
    return with_windows(settings, spec, lambda number: number < full, enabled=enabled)
