"""A small checkpoint of every family that transformers has a class for, with the options that exercise most code.

Each has 4 query heads and, if it has experts, 8 of them. Windows and RoPE's limits are shorter than the documents.
"""

import json
import shutil
from functools import cache

from tests.models.cases import DELTA, ODD
from tests.support import reference
from tests.support.experts import DEEPSEEK, YARN
from tests.support.scratch import new_folder

_EXPERTS = {"moe_intermediate_size": 11, "num_experts": 8, "num_experts_per_tok": 3}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 13}
_LOCAL = {"intermediate_size": 11, "num_local_experts": 8, "num_experts_per_tok": 3}
_LATENT = DEEPSEEK | {"num_key_value_heads": 4}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 3.0, 7.0]}
_GEMMA = _WINDOWS | {
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
SETTINGS = {
    "deepseek_v2": _LATENT
    | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0, "n_shared_experts": 2},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA | {"attention_bias": True, "num_key_value_heads": 1},
    "glm4": {"pad_token_id": 3},
    "glm4_moe": {key: DEEPSEEK[key] for key in ("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok")}
    | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": _LATENT | {"rope_parameters": YARN},
    "gpt_oss": _LOCAL | _WINDOWS | {"swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    "internlm3": {
        "max_position_embeddings": 12,
        "rope_parameters": {"rope_type": "dynamic", "factor": 6.0, "rope_theta": 100.0},
    },
    "kimi_k2": _LATENT | {"n_group": 1, "topk_group": 1},
    "minimax_m2": _LOCAL | {"rotary_dim": 4, "num_key_value_heads": 1},
    "mixtral": _LOCAL | {"sliding_window": 6},
    "olmo3": _WINDOWS
    | {"rope_parameters": {"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}},
    "phi3": {
        "pad_token_id": 3,
        "sliding_window": 7,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 12,
        "rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.75, "rope_theta": 100.0},
    },
    "qwen2_5_vl": {"rope_parameters": _MROPE, "tie_word_embeddings": True},
    "qwen2_moe": _SHARED | {"use_sliding_window": True, "sliding_window": 5, "mlp_only_layers": [0]},
    "qwen3_5_moe": _SHARED | DELTA,
    "qwen3_5_moe_text": _SHARED | DELTA,
    "qwen3_next": _SHARED | DELTA,
    "qwen3_vl": {"rope_parameters": _MROPE},
    "qwen3_vl_moe": _EXPERTS | {"rope_parameters": _MROPE},
    "seed_oss": {"attention_dropout": 0.0, "residual_dropout": 0.0, "attention_out_bias": True},
}
WITH_EXPERTS = [family for family, settings in SETTINGS.items() if "num_experts_per_tok" in settings]


@cache
def checkpoint(family):
    if family != "kimi_k2":
        return reference.checkpoint(family, **ODD | SETTINGS[family])
    folder = shutil.copytree(reference.checkpoint("deepseek_v3", **ODD | SETTINGS[family]), new_folder() / family)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    return folder
