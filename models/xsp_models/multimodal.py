"""The text model of a vision-language checkpoint. Its vision tower is not trained, and is copied to the export."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xsp.hub.config.hf_config import HFConfig
from xsp.nn.model import Model
from xsp_models.common import with_passthrough

LANGUAGE_MODEL = "model.language_model"
"""The name of the decoder in transformers' multimodal classes."""


def text_model(
    settings: HFConfig,
    build: Callable[[HFConfig, bool], Model],
    architectures: Sequence[str],
    vision: Sequence[str],
    *,
    tied: bool = False,
    flat: bool = False,
) -> Model:
    """Return `build(text_settings, tied)`, and pass through the tensors whose names start with one of `vision`.

    `tied` is the family's default. A `flat` config may have the text settings at its top level.
    """
    if settings.text is None and not flat:
        raise settings.refuse("text_config", "it must contain the text model's settings")
    text = settings.text or settings
    settings.only("architectures", *([name] for name in architectures))
    tied = settings.flag("tie_word_embeddings", text.flag("tie_word_embeddings", tied))
    model = build(text, tied)
    text.finish()

    def export_config(config: dict[str, Any]) -> dict[str, Any]:
        # transformers reads this key at the top level only.
        return {"tie_word_embeddings": tied} | config

    return replace(with_passthrough(model, *vision), export_config=export_config)
