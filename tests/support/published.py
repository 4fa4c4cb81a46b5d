"""The settings of published models."""

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "attention_bias": False,
    "attention_dropout": 0.0,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "ep_size": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "attention_bias": False,
    "attention_dropout": 0.0,
    "use_sliding_window": False,
    "sliding_window": None,
    "max_window_layers": 48,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "rope_scaling": None,
}


def _sized(vocabulary, width, layers, heads, kv_heads, inner=None, **others):
    keys = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = dict(zip(keys, (vocabulary, width, layers, heads, kv_heads), strict=True))
    return sizes | ({"intermediate_size": inner} if inner else {}) | others


def _multimodal(text):
    return {"text_config": text, "vision_config": {}}


_MROPE = {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}}
_NO_GROUPS = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_QWEN3_5_35B = _sized(248320, 2048, 40, 16, 2)
FULL_SIZE = {
    "deepseek_v2": _sized(102400, 2048, 27, 16, 16, 10944, moe_intermediate_size=1408, q_lora_rank=None)
    | {"num_experts_per_tok": 6, **_NO_GROUPS},
    "gemma3": _multimodal(
        _sized(262208, 5376, 62, 32, 16, 21504, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024)
    ),
    "gemma3_text": _sized(262144, 1152, 26, 4, 1, 6912, sliding_window=512),
    "glm4": _sized(151552, 4096, 40, 32, 2, 13696),
    "glm4_moe": _sized(151552, 4096, 46, 96, 8, 10944, head_dim=128, attention_bias=True),
    "glm4_moe_lite": _sized(154880, 2048, 47, 20, 20, 10240),
    "gpt_oss": _sized(
        201088, 2880, 24, 64, 8, 2880, num_local_experts=32, quantization_config={"quant_method": "mxfp4"}
    ),
    "internlm3": _sized(128512, 4096, 48, 32, 2, 10240, rope_scaling={"rope_type": "dynamic", "factor": 6.0}),
    "kimi_k2": _sized(163840, 7168, 61, 64, 64, 18432, n_routed_experts=384, **_NO_GROUPS),
    "minimax_m2": _sized(200064, 3072, 62, 48, 8, 1536, rotary_dim=64, num_local_experts=256),
    "mixtral": _sized(32000, 4096, 32, 32, 8, 14336, num_local_experts=8),
    "olmo3": _sized(100278, 4096, 32, 32, 32, 11008),
    "phi3": _sized(100352, 5120, 40, 40, 10, 17920),
    "qwen2_5_vl": _sized(152064, 3584, 28, 28, 4, 18944, vision_config={})
    | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
    "qwen2_moe": _sized(151936, 2048, 24, 16, 16, num_experts=60),
    "qwen3_5_moe": _multimodal(_QWEN3_5_35B | {"num_experts": 256}),
    "qwen3_5_moe_text": _QWEN3_5_35B | {"num_experts": 256},
    "qwen3_next": _sized(151936, 2048, 48, 16, 2, num_experts=512),
    "qwen3_vl": _multimodal(_sized(151936, 4096, 36, 32, 8, 12288, **_MROPE)),
    "qwen3_vl_moe": _multimodal(
        _sized(151936, 2048, 48, 32, 4, head_dim=128, moe_intermediate_size=768, **_MROPE)
        | {"num_experts": 128, "num_experts_per_tok": 8}
    ),
    "seed_oss": _sized(155136, 5120, 64, 80, 8, 27648, attention_dropout=0.0, residual_dropout=0.0),
}
"""The sizes of one published model of each family. Most values that equal transformers' defaults are left out."""

LLAMA_3_1_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
