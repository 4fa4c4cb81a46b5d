"""InternLM3: Llama with its own names for the bias settings. Its published config uses dynamic NTK scaling."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.model import Model
from xsp_models.common import dense_decoder, read_attention


@debug_config(max_position_embeddings=64, rope_scaling={"rope_type": "dynamic", "factor": 6.0})
def internlm3(settings: HFConfig) -> Model:
    settings.set_defaults(rms_norm_eps=1e-5, pad_token_id=2, max_position_embeddings=32768)
    settings.get("auto_map")  # The remote code computes the same as the class in transformers.
    qkv_bias = settings.flag("qkv_bias", settings.flag("attention_bias", False))
    bias = settings.flag("bias", settings.flag("mlp_bias", False))
    spec = replace(read_attention(settings, kv_heads=2, dim=128), qkv_bias=qkv_bias, out_bias=bias)
    return dense_decoder(settings, [spec] * settings.size("num_hidden_layers"), mlp_bias=bias)
