"""The decoder that Llama and its relatives share, and readers of their common config keys."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xsp.hub.config.hf_config import FULL, SLIDING, HFConfig
from xsp.hub.config.rope import read_rope
from xsp.nn.blocks import PRE_NORM, DecoderLayer, Embedding, LMHead, NormPlaces, Sublayer
from xsp.nn.init import NormalInit
from xsp.nn.mlp import GatedMLP
from xsp.nn.model import Model
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Parameter
from xsp.nn.rotary import Rotary
from xsp.nn.self_attention import AttentionSpec, SelfAttention
from xsp_models.llama_tokenizer import load_tokenizer

MLPFactory = Callable[[str, int], Sublayer]
"""Returns the MLP of a decoder layer, from the layer's name and number."""

# The multimodal classes of transformers, such as Qwen3.5's, nest this decoder one level deeper.
_TEXT_ONLY_PREFIXES = {"model.language_model.": "model."}


def read_attention(
    settings: HFConfig, *, kv_heads: int | None = None, dim: int | None = None, **rotary: Any
) -> AttentionSpec:
    """Read the GQA heads and RoPE. `kv_heads` and `dim` are the family's defaults; `rotary` goes to `read_rope`."""
    heads = settings.size("num_attention_heads")
    kv_heads = settings.optional_size("num_key_value_heads", kv_heads) or heads
    dim = settings.size("head_dim", dim or settings.size("hidden_size") // heads)
    if heads % kv_heads:
        raise settings.refuse("num_key_value_heads", f"{heads} query heads are not divisible by {kv_heads} KV heads")
    if dim % 2:
        raise settings.refuse("head_dim", f"RoPE needs an even head size, but it is {dim}")
    rope = read_rope(settings, dim, **rotary)
    return AttentionSpec(heads, kv_heads, dim, Rotary(rope.frequencies, rope.scale, for_length=rope.for_length))


def read_layer_types(
    settings: HFConfig,
    is_full: Callable[[int], bool],
    kinds: tuple[str, str] = (SLIDING, FULL),
    key: str = "layer_types",
) -> list[str]:
    """Read which of two `kinds` each layer is. Without `key`, a layer is the second kind if `is_full(number)`."""
    count = settings.size("num_hidden_layers")
    found = settings.get(key, [kinds[is_full(number)] for number in range(count)])
    if not isinstance(found, list) or any(kind not in kinds for kind in found):
        raise settings.refuse(key, f"it must be a list of {' and '.join(kinds)}")
    if len(found) != count:
        raise settings.refuse(key, f"it names {len(found)} layers, and num_hidden_layers is {count}")
    return found


def with_windows(
    settings: HFConfig, spec: AttentionSpec, is_full: Callable[[int], bool], *, enabled: bool = True
) -> list[AttentionSpec]:
    """Return each layer's spec, with `sliding_window` where `layer_types` or `is_full` says so.

    `enabled` is the value of `use_sliding_window`, in a family that has that key.
    """
    settings.get("sliding_window")
    window = settings.optional_size("sliding_window", 4096) if enabled else None
    kinds = read_layer_types(settings, lambda number: window is None or is_full(number))
    if window is None and SLIDING in kinds:
        needs = "a sliding_window" if enabled else "use_sliding_window and a sliding_window"
        raise settings.refuse("layer_types", f"{SLIDING} needs {needs}")
    return [replace(spec, window=window if kind == SLIDING else None) for kind in kinds]


def read_eps(settings: HFConfig) -> float:
    return settings.above("rms_norm_eps", 0, 1e-6)


def read_init(settings: HFConfig) -> NormalInit:
    """Read the distribution of the initial weights from `initializer_range`."""
    return NormalInit(std=settings.number("initializer_range", 0.02))


def dense_mlps(settings: HFConfig, **options: Any) -> MLPFactory:
    """Return a factory of dense MLPs. `options` go to `GatedMLP`."""
    width, inner, initial = settings.size("hidden_size"), settings.size("intermediate_size"), read_init(settings)
    return lambda name, number: GatedMLP(f"{name}.mlp", width, inner, initial, **options)


def dense_decoder(
    settings: HFConfig, layers: Sequence[AttentionSpec], *, mlp_bias: bool = False, **options: Any
) -> Model:
    """Like `decoder_with`, with a SwiGLU MLP in each layer."""
    return decoder_with(settings, layers, dense_mlps(settings, bias=mlp_bias), **options)


def decoder_with(settings: HFConfig, layers: Sequence[AttentionSpec], mlp: MLPFactory, **options: Any) -> Model:
    """Build a decoder with self-attention by one spec per layer. `options` go to `build_decoder`."""
    width, initial = settings.size("hidden_size"), read_init(settings)

    def sublayers(name: str, number: int) -> tuple[Sublayer, Sublayer]:
        return SelfAttention(f"{name}.self_attn", width, layers[number], initial), mlp(name, number)

    return build_decoder(settings, sublayers, **options)


def build_decoder(
    settings: HFConfig,
    sublayers: Callable[[str, int], tuple[Sublayer, Sublayer]],
    *,
    root: str = "model",
    centred: bool = False,
    tied: bool | None = None,
    norms: NormPlaces = PRE_NORM,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    head_name: str = "lm_head",
) -> Model:
    """Build the embedding, the decoder layers and the LM head, with Llama's tensor names.

    `sublayers(name, number)` returns a layer's attention and MLP. `root` is the prefix of the tensor names. With
    `centred`, each norm scales by 1 + weight. `tied` replaces the config's `tie_word_embeddings`.
    """
    vocabulary, width, count = map(settings.size, ("vocab_size", "hidden_size", "num_hidden_layers"))
    eps = read_eps(settings)
    table = Parameter(f"{root}.embed_tokens.weight", (vocabulary, width), read_init(settings))
    tied = settings.flag("tie_word_embeddings", False) if tied is None else tied
    copies = {f"{head_name}.weight": table.name} if tied else {}

    def layer(number: int) -> DecoderLayer:
        name = f"{root}.layers.{number}"
        return DecoderLayer(name, width, eps, *sublayers(name, number), centred=centred, norms=norms)

    def is_ignored(name: str) -> bool:
        return is_dropped_layer(name, f"{root}.layers", count) or name in copies or name.endswith("rotary_emb.inv_freq")

    embedding = Embedding(table, _read_padding(settings, vocabulary), embedding_scale)
    head = LMHead(RMSNorm(f"{root}.norm", width, eps, centred=centred), head_name, table, tied=tied, scale=logit_scale)
    layers = [layer(number) for number in range(count)]
    return Model(
        embedding,
        layers,
        head,
        vocabulary,
        is_ignored,
        copies,
        tokenizer=load_tokenizer,
        text_only_prefixes=_TEXT_ONLY_PREFIXES,
    )


def with_passthrough(model: Model, *prefixes: str) -> Model:
    """Return a model that does not load the tensors with these prefixes, and copies them to an export."""
    return replace(
        model,
        is_ignored=lambda name: model.is_ignored(name) or name.startswith(prefixes),
        is_passthrough=lambda name: name.startswith(prefixes),
    )


def is_dropped_layer(name: str, layers: str, count: int) -> bool:
    """Return whether a tensor belongs to a layer after the first `count`, as when model.overrides removes layers."""
    found = re.match(rf"{re.escape(layers)}\.(\d+)\.", name)
    return found is not None and int(found[1]) >= count


def _read_padding(settings: HFConfig, vocabulary: int) -> int | None:
    padding = settings.get("pad_token_id")
    if "pad_token_id" not in settings.values and padding is not None and padding >= vocabulary:
        return None  # The family's default is for its published vocabulary.
    if padding is not None and (type(padding) is not int or not -vocabulary <= padding < vocabulary):
        raise settings.refuse("pad_token_id", f"it must be null or a token id below {vocabulary}")
    return None if padding is None else padding % vocabulary
