"""Seed-OSS: Llama with a separate bias setting for the attention's output projection."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.model import Model
from xsp_models.common import dense_decoder, read_attention


@debug_config(attention_dropout=0, residual_dropout=0)
def seed_oss(settings: HFConfig) -> Model:
    settings.set_defaults(pad_token_id=1)
    qkv_bias, out_bias = settings.flag("attention_bias", True), settings.flag("attention_out_bias", False)
    spec = replace(read_attention(settings, kv_heads=8, dim=128), qkv_bias=qkv_bias, out_bias=out_bias)
    layers, mlp_bias = [spec] * settings.size("num_hidden_layers"), settings.flag("mlp_bias", False)
    return dense_decoder(settings, layers, mlp_bias=mlp_bias)
