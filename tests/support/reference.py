"""The independent reference: transformers, unsplit, one document at a time, with torch's AdamW."""

import json
import re
import shutil
from functools import cache

import numpy as np

from tests.support import chatglm
from tests.support.jobs import Result
from tests.support.scratch import new_folder
from xsp.hub.source import locate

SMALL = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
_QWEN3_TOWER = _TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {
    "gemma3": _SIGLIP | {"image_size": 32, "patch_size": 2, "vision_use_head": False},
    "qwen2_5_vl": _TOWER | {"fullatt_block_indexes": [0]},
    "qwen3_vl": _QWEN3_TOWER,
    "qwen3_vl_moe": _QWEN3_TOWER,
    "qwen3_5_moe": _TOWER | {"num_position_embeddings": 4},
}
"""The vision tower of each multimodal family."""
_MIXTRAL = {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}
_RENAMED = {
    "gemma3": {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    "qwen2_5_vl": {"model.language_model.": "model."},
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
}


def checkpoint(family="llama", heads=4, kv_heads=2, **config):
    """The folder of a small model with random weights. Its norms and biases are random too, so that they matter."""
    config = SMALL | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | config
    if family in VISION:
        tied = {"tie_word_embeddings": config.get("tie_word_embeddings", family == "gemma3")}
        config = {"text_config": config | tied, "vision_config": VISION[family], **tied}
    return _checkpoint(family, json.dumps(config))


def auto_class(config):
    import transformers

    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


@cache
def _checkpoint(family, config):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = json.loads(config)
    model = auto_class(config).from_config(transformers.AutoConfig.for_model(family, **config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
            if name.endswith("A_log"):  # so slow a decay that state crosses the edges of shards
                weight -= 4
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.1)
    return _saved(model)


@cache
def adapter(folder, targets="all-linear", **options):
    """The folder of a PEFT adapter for that model. Its B is not zero, or A would get no gradient."""
    import peft
    import torch

    torch.manual_seed(0)
    base, targets = load(folder), targets if isinstance(targets, str) else list(targets)
    if targets == "all-linear" and hasattr(base, "transformer"):  # PEFT would not know ChatGLM3's output layer.
        targets = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, **options))
    with torch.no_grad():
        for name, weight in trained(model).items():
            if "visual." not in name and "vision_tower." not in name:
                weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    return _saved(model, save_embedding_layers=False)


def altered(folder, changes):
    """A copy of a checkpoint. `changes` has a function for the tensors whose names end in each of its keys."""
    from safetensors.numpy import load_file, save_file

    copy, tensors = new_folder(), load_file(folder / "model.safetensors")
    shutil.copy(folder / "config.json", copy)
    for ending, change in changes.items():
        tensors |= {name: change(tensor) for name, tensor in tensors.items() if name.endswith(ending)}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def _saved(model, **options):
    folder = new_folder()
    model.save_pretrained(folder, **options)
    return folder


def trained(model):
    """By their names in a checkpoint, without PEFT's additions."""
    return {
        name.removeprefix("base_model.model.").replace(".default.", ".").replace(".modules_to_save.", "."): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def unstacked(arrays, family=None):
    """transformers' or PEFT's tensors under xsp's names, which are the checkpoint's with a tensor for each expert."""
    stored = {}
    for name, array in arrays.items():
        layer, stacked, kind = name.partition(".experts.")
        if not stacked:
            stored[name] = array
        elif "lora_" in kind:
            stored |= _expert_factors(f"{layer}.experts", kind, array, family)
        else:
            suffix = "bias" if kind.endswith("_bias") else "weight"
            for number, one in enumerate(array):
                parts = _projections(one.T if family == "gpt_oss" else one, "gate_up" in kind, family)
                stored |= {f"{layer}.experts.{number}.{own}.{suffix}": part for own, part in parts.items()}
    for old, new in _RENAMED.get(family, {}).items():
        stored = {name.replace(old, new): array for name, array in stored.items()}
    return stored


def _projections(array, is_gate_up, family):
    if not is_gate_up:
        return {"down_proj": array}
    halves = (array[::2], array[1::2]) if family == "gpt_oss" else np.split(array, 2)
    return dict(zip(("gate_proj", "up_proj"), halves, strict=True))


def _expert_factors(experts, kind, array, family):
    """All test models have 8 experts, and the adapters of their stacks always include down_proj."""
    is_gate_up = kind.startswith("base_layer")
    if "lora_A" in kind:
        label = "gate_up_proj" if is_gate_up else "down_proj"
        return {f"{experts}.{number}.{label}.lora_A.weight": one for number, one in enumerate(np.split(array, 8))}
    return {
        f"{experts}.{number}.{own}.lora_B.weight": part
        for number in range(8)
        for own, part in _projections(array[:, number::8], is_gate_up, family).items()
    }


def load(folder, dtype="float32", lora=None):
    import torch
    import transformers

    torch.set_num_threads(1)  # These models are tiny, and more threads would only fight the ranks for the cores.
    config = locate(str(folder)).config
    if config["model_type"] == "chatglm":
        model = chatglm.load(folder)
    else:
        options = {"dtype": getattr(torch, dtype), "experts_implementation": "eager"}
        if config["model_type"] == "kimi_k2":  # Its own code is DeepSeek-V3's.
            options["config"] = transformers.DeepseekV3Config(**config | {"model_type": "deepseek_v3"})
        model = auto_class(config).from_pretrained(folder, **options)
    if lora:
        import peft

        model = peft.PeftModel.from_pretrained(model, lora, is_trainable=True, autocast_adapter_dtype=False)
    return model.train()


def flat(step):
    return [document for batches in step for batch in batches for document in batch]


def backward(model, documents):
    """The mean loss over all targets, with its gradient left in the model."""
    import torch

    rows = [(torch.tensor([d["input_ids"]]), torch.tensor([d.get("labels", d["input_ids"])])) for d in documents]
    targets = sum(int((labels[0, 1:] != -100).sum()) for _, labels in rows)
    if hasattr(getattr(model, "config", None), "vision_config"):  # Not all of these classes take num_items_in_batch.
        pairs = ((model(input_ids=ids, use_cache=False).logits[0, :-1].float(), labels[0, 1:]) for ids, labels in rows)
        loss = sum(torch.nn.functional.cross_entropy(*pair, reduction="sum") for pair in pairs) / targets
    else:
        options = {"num_items_in_batch": targets, "use_cache": False}
        loss = sum(model(input_ids=ids, labels=labels, **options).loss for ids, labels in rows)
    loss.backward()
    return loss.item()


def gradients(folder, step, dtype="float32", lora=None):
    return gradients_of(load(folder, dtype, lora), step)


def gradients_of(model, step):
    loss = backward(model, flat(step))
    grads = {name: weight.grad.float().numpy() for name, weight in _in_text_model(model).items()}
    return Result.of(loss, unstacked(grads, _family(model)))


def _in_text_model(model):
    return {name: x for name, x in trained(model).items() if not re.search(r"visual\.|vision_tower|multi_modal", name)}


def _family(model):
    return getattr(getattr(model, "config", None), "model_type", None)


def train(folder, steps, rate, *, weight_decay=0.0, clip=1.0, eps=1e-8, lora=None):
    import torch

    model = load(folder, lora=lora)
    groups = [
        {"params": [w for w in model.parameters() if w.ndim > 1], "weight_decay": weight_decay},
        {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.95), eps=eps)
    results = []
    for step in steps:
        loss = backward(model, flat(step))
        results.append((loss, torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item()))
        optimizer.step()
        optimizer.zero_grad()
    return results, unstacked({name: x.detach().numpy() for name, x in _in_text_model(model).items()}, _family(model))
