"""Attention whose RoPE differs between sliding-window layers and full-attention layers, as in Gemma 3 and OLMo 3."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xsp.hub.config.hf_config import FULL, SLIDING, HFConfig, is_by_layer_type
from xsp.nn.self_attention import AttentionSpec
from xsp_models.common import read_attention, with_windows


def read_layers(
    settings: HFConfig, is_full: Callable[[int], bool], thetas: dict[str, float], **options: Any
) -> list[AttentionSpec]:
    """Return each layer's spec. `thetas` has each layer type's default base, and `options` go to `read_attention`.

    The old keys `rope_theta` and `rope_scaling` apply to full attention only.
    """
    sections, scaling = settings.get("rope_parameters", {}), settings.get("rope_scaling", {})
    if sections and not is_by_layer_type(sections):
        raise settings.refuse("rope_parameters", f"in this family it must have the keys {FULL} and {SLIDING}")
    specs = {}
    for kind, theta in thetas.items():
        if not isinstance(section := sections.get(kind) or {}, dict) or not isinstance(scaling, dict):
            raise settings.refuse("rope_parameters" if sections else "rope_scaling", "it must contain mappings")
        origin = f"{settings.origin}: {f'rope_parameters.{kind}' if sections else 'rope_scaling'}"
        section = HFConfig(section | scaling if kind == FULL else section, origin)
        theta = settings.above("rope_theta", 1, theta) if kind == FULL else theta
        specs[kind] = read_attention(settings, default_theta=theta, section=section, **options)
    layers = with_windows(settings, specs[FULL], is_full)
    return [replace(spec, rotary=specs[SLIDING].rotary) if spec.window else spec for spec in layers]
