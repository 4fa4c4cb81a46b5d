"""Small checkpoints of the families that have experts."""

import numpy as np

from tests.support import reference

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK = {
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "head_dim": 4,
    "v_head_dim": 6,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 11,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "max_position_embeddings": 64,
    "rope_parameters": YARN,
}


def deepseek(**config):
    return reference.checkpoint("deepseek_v3", 4, 4, **DEEPSEEK | config)


def qwen3_moe(**config):
    return reference.checkpoint(
        "qwen3_moe", **{"moe_intermediate_size": 11, "num_experts": 8, "num_experts_per_tok": 2} | config
    )


def lopsided():
    """A DeepSeek-V3 that sends every token to the first of its four experts."""
    small = deepseek(n_routed_experts=4, num_experts_per_tok=1, n_group=1, topk_group=1, norm_topk_prob=False)
    return reference.altered(small, {BIAS: lambda bias: bias + np.float32([9, 0, 0, 0])})


def routings(model):
    """A list that gets (router, logits, choices) for each document and layer."""
    seen = []
    for module in model.modules():
        if type(module).__name__.lower().endswith("topkrouter"):
            module.register_forward_hook(lambda router, _, out: seen.append((router, out[0], out[2])))
    return seen


def with_balance_loss(case, weight):
    """The reference's gradients of the case's first step, with the balance loss as DeepSeek-V3's paper has it."""
    import torch

    model, documents = reference.load(case.folder), reference.flat([case.steps[0]])
    seen, total = routings(model), 0
    for document in documents:
        model(input_ids=torch.tensor([document["input_ids"]]), use_cache=False)
    for router, logits, choices in seen:
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(1)
        load = choices.flatten().bincount(minlength=scores.shape[1]) * scores.shape[1] / choices.numel()
        total = total + (load * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    (total * weight / len(documents)).backward()
    return reference.gradients_of(model, [case.steps[0]])
