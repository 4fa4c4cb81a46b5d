"""ChatGLM3: a Llama-style decoder with fused projections, and interleaved RoPE on half of each head."""

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.config.rope import read_rope
from xsp.nn.blocks import DecoderLayer, Embedding, LMHead
from xsp.nn.init import NormalInit
from xsp.nn.mlp import GatedMLP
from xsp.nn.model import Model
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Parameter
from xsp.nn.rotary import Rotary
from xsp.nn.self_attention import AttentionSpec, SelfAttention
from xsp_models.chatglm.tokenizer import load_tokenizer
from xsp_models.common import is_dropped_layer, read_init

_LAYERS = "transformer.encoder.layers"
_INV_FREQ = "transformer.rotary_pos_emb.inv_freq"

# The usual names of ChatGLM3's size settings. Some tools write them into its config, but its remote code ignores them.
_SYNONYMS = {
    "vocab_size": "padded_vocab_size",
    "intermediate_size": "ffn_hidden_size",
    "num_hidden_layers": "num_layers",
    "num_key_value_heads": "multi_query_group_num",
    "head_dim": "kv_channels",
}


# In channels that RoPE rotates little or not at all, the gradient of the key bias is only rounding noise, which AdamW
# magnifies. These initial values and a low rope_ratio keep that effect small in 16 bits.
@debug_config(
    init={"word_embeddings.weight": NormalInit(std=0.3), "dense.weight": NormalInit(std=0.02)},
    parallel={"tp": 2},
    **dict.fromkeys(_SYNONYMS),
    padded_vocab_size=256,
    ffn_hidden_size=192,
    num_layers=2,
    multi_query_attention=True,
    multi_query_group_num=2,
    kv_channels=64,
    add_qkv_bias=True,
    rope_ratio=2,
)
def chatglm(settings: HFConfig) -> Model:
    _check_variant(settings)
    vocabulary, width, inner = map(settings.size, ("padded_vocab_size", "hidden_size", "ffn_hidden_size"))
    count, spec, initial = settings.size("num_layers"), _read_attention(settings), read_init(settings)
    eps = settings.above("layernorm_epsilon", 0, 1e-5)
    _check_synonyms(settings)
    table = Parameter("transformer.embedding.word_embeddings.weight", (vocabulary, width), initial)

    def layer(name: str) -> DecoderLayer:
        attention = SelfAttention(f"{name}.self_attention", width, spec, initial, fused="query_key_value", out="dense")
        mlp = GatedMLP(
            f"{name}.mlp", width, inner, initial, bias=spec.out_bias, fused="dense_h_to_4h", down="dense_4h_to_h"
        )
        return DecoderLayer(name, width, eps, attention, mlp)

    def is_ignored(name: str) -> bool:
        return is_dropped_layer(name, _LAYERS, count) or name == _INV_FREQ

    embedding = Embedding(table)  # Unlike the families in transformers, ChatGLM3 trains the row of pad_token_id.
    layers = [layer(f"{_LAYERS}.{number}") for number in range(count)]
    norm = RMSNorm("transformer.encoder.final_layernorm", width, eps)
    head = LMHead(norm, "transformer.output_layer", table, tied=False)
    return Model(
        embedding,
        layers,
        head,
        vocabulary,
        is_ignored,
        # The model's remote code never uses the stored frequencies, but expects to find them in the checkpoint.
        is_passthrough=lambda name: name == _INV_FREQ,
        tokenizer=load_tokenizer,
        remote_code=True,
    )


def _read_attention(settings: HFConfig) -> AttentionSpec:
    heads, kv_heads = settings.size("num_attention_heads"), settings.size("multi_query_group_num", 1)
    dim = settings.size("kv_channels", 128)
    if heads % kv_heads:
        raise settings.refuse("multi_query_group_num", f"{heads} query heads are not divisible by {kv_heads} KV heads")
    if dim % 4:
        raise settings.refuse("kv_channels", "it must be divisible by 4, because RoPE rotates pairs in half a head")
    # The remote code reads none of the usual RoPE settings, so they would have no effect in an exported model.
    rope = read_rope(HFConfig({}, settings.origin), dim, _read_theta(settings), partial=0.5)
    bias = settings.flag("add_bias_linear", False)
    qkv_bias = settings.flag("add_qkv_bias", False) or bias
    return AttentionSpec(heads, kv_heads, dim, Rotary(rope.frequencies, interleaved=True), qkv_bias, bias)


def _read_theta(settings: HFConfig) -> float:
    ratio = settings.number("rope_ratio", 1)
    if ratio < 1:
        raise settings.refuse("rope_ratio", "it must be 1 or more")
    # ChatGLM2's config has the same keys. It can be recognized only by its name, or by the values of its 32K model.
    name = str(settings.get("_name_or_path", "")).lower()
    values = (ratio, settings.get("seq_length"), settings.get("hidden_size"))
    if ratio != 1 and "chatglm3" not in name and ("chatglm2" in name or values == (16, 32768, 4096)):
        raise settings.refuse(
            "rope_ratio",
            "this looks like ChatGLM2, which divides positions by it where ChatGLM3 multiplies the base. "
            "If it is ChatGLM3, set model.overrides._name_or_path=chatglm3",
        )
    for usual in ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"):
        if settings.get(usual) is not None:
            raise settings.refuse(usual, "ChatGLM3's RoPE is fixed, with a base of 10,000 x rope_ratio")
    return 10000 * ratio


def _check_variant(settings: HFConfig) -> None:
    if settings.get("position_encoding_2d") is not None:
        raise settings.refuse("position_encoding_2d", "this is the first ChatGLM, and xsp trains ChatGLM3")
    if not settings.flag("multi_query_attention", False):
        raise settings.refuse("multi_query_attention", "it must be true, or Q, K and V are stored in another order")
    if settings.get("quantization_bit"):
        raise settings.refuse("quantization_bit", "quantized weights cannot be trained. Use the unquantized checkpoint")
    if settings.get("pre_seq_len") is not None:
        raise settings.refuse("pre_seq_len", "P-tuning's prefix is not supported")
    settings.only("architectures", [], ["ChatGLMModel"], ["ChatGLMForConditionalGeneration"])
    for name in ("rmsnorm", "post_layer_norm"):
        settings.only(name, True)
    for name in ("apply_residual_connection_post_layernorm", "fp32_residual_connection", "tie_word_embeddings"):
        settings.only(name, False)
    settings.get("auto_map")  # This module replaces the remote code that auto_map names.
    settings.get("apply_query_key_layer_scaling")  # It has no net effect on the attention scores.


def _check_synonyms(settings: HFConfig) -> None:
    for usual, own in _SYNONYMS.items():
        if settings.get(usual) not in (None, settings.get(own)):
            raise settings.refuse(usual, f"ChatGLM3 reads {own}, which is {settings.get(own)}, and they must agree")
