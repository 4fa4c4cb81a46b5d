"""GLM-4-0414 (dense), GLM-4.5 and later (MoE), and GLM-4.7-Flash (MoE with multi-head latent attention)."""

from dataclasses import replace

from xsp.families import debug_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import NormPlaces
from xsp.nn.model import Model
from xsp_models.common import decoder_with, dense_mlps, read_attention, read_eps, read_layer_types
from xsp_models.deepseek_v3 import DEBUG_LATENT, latent_decoder, sigmoid_routing
from xsp_models.moe import DEBUG_EXPERTS, deepseek_mlps, without_mtp

_NORMS = NormPlaces(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")


@debug_config(rms_norm_eps=1e-5)
def glm4(settings: HFConfig) -> Model:
    settings.set_defaults(rms_norm_eps=1.5625e-7, pad_token_id=151329)
    spec = read_attention(settings, kv_heads=2, dim=128, partial=0.5)
    spec = replace(spec, rotary=replace(spec.rotary, interleaved=True), qkv_bias=settings.flag("attention_bias", True))
    layers, mlp = [spec] * settings.size("num_hidden_layers"), dense_mlps(settings, fused="gate_up_proj")
    return decoder_with(settings, layers, mlp, norms=_NORMS)


@debug_config(**DEBUG_EXPERTS, n_routed_experts=4, use_qk_norm=True)
def glm4_moe(settings: HFConfig) -> Model:
    settings.set_defaults(moe_intermediate_size=1408, n_routed_experts=128, num_experts_per_tok=8)
    settings.set_defaults(routed_scaling_factor=1, first_k_dense_replace=1, n_group=1, topk_group=1, rms_norm_eps=1e-5)
    spec = replace(read_attention(settings, kv_heads=8, partial=0.5), qkv_bias=settings.flag("attention_bias", False))
    spec = replace(spec, qk_norm_eps=read_eps(settings) if settings.flag("use_qk_norm", False) else None)
    layers, mlp = [spec] * settings.size("num_hidden_layers"), deepseek_mlps(settings, sigmoid_routing(settings))
    return replace(decoder_with(settings, layers, mlp), export_config=without_mtp)


@debug_config(**DEBUG_LATENT, qk_nope_head_dim=64, v_head_dim=128)
def glm4_moe_lite(settings: HFConfig) -> Model:
    settings.set_defaults(moe_intermediate_size=1536, n_routed_experts=64, num_experts_per_tok=4)
    settings.set_defaults(routed_scaling_factor=1.8, n_group=1, topk_group=1, rms_norm_eps=1e-5)
    settings.set_defaults(q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    is_meant = settings.get("mlp_layer_types") is None or settings.is_overridden("first_k_dense_replace")
    if is_meant and settings.get("first_k_dense_replace", 1) != 1:
        raise settings.refuse("first_k_dense_replace", "transformers ignores it in this family. Set mlp_layer_types")
    kinds = read_layer_types(settings, lambda number: number > 0, ("dense", "sparse"), "mlp_layer_types")
    mlp = deepseek_mlps(settings, sigmoid_routing(settings), lambda number: kinds[number] == "dense")
    return replace(latent_decoder(settings, mlp), export_config=without_mtp)
