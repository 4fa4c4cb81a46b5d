"""ChatGLM3 checkpoints, and their reference: transformers' GlmForCausalLM, which differs in names and in fusing."""

import copy
import io
import json
from collections import Counter
from functools import cache, partial

import numpy as np

from tests.support.scratch import new_folder

# The keys of the published config.json, at small sizes.
CONFIG = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {
        "AutoConfig": "configuration_chatglm.ChatGLMConfig",
        "AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration",
        "AutoModelForCausalLM": "modeling_chatglm.ChatGLMForConditionalGeneration",
    },
    "add_bias_linear": False,
    "add_qkv_bias": True,
    "apply_query_key_layer_scaling": True,
    "apply_residual_connection_post_layernorm": False,
    "attention_dropout": 0.0,
    "attention_softmax_in_fp32": True,
    "bias_dropout_fusion": True,
    "eos_token_id": 2,
    "ffn_hidden_size": 48,
    "fp32_residual_connection": False,
    "hidden_dropout": 0.0,
    "hidden_size": 32,
    "kv_channels": 8,
    "layernorm_epsilon": 1e-5,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "num_attention_heads": 4,
    "num_layers": 2,
    "original_rope": True,
    "pad_token_id": 0,
    "padded_vocab_size": 96,
    "post_layer_norm": True,
    "rmsnorm": True,
    "rope_ratio": 50,
    "seq_length": 32768,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "use_cache": True,
}
INV_FREQ = "transformer.rotary_pos_emb.inv_freq"
PIECES = 300

_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    **{f"self_attn.{part}_proj": "self_attention.query_key_value" for part in "qkv"},
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def checkpoint(heads=4, kv_heads=2, **config):
    """The folder of a small ChatGLM3 with random weights."""
    sizes = {"num_attention_heads": heads, "multi_query_group_num": kv_heads}
    return _checkpoint(json.dumps(CONFIG | sizes | config))


def load(folder):
    """The reference for a folder with the config of a `checkpoint`, with its modules fused and named as ChatGLM3's."""
    import torch

    glm, model = _reference(json.loads((folder / "config.json").read_text())), torch.nn.Module()
    modules = {name: module for name, module in glm.named_modules() if "weight" in module._parameters}
    fused = _fused({name: weight.detach().numpy() for name, weight in glm.named_parameters()})
    rows = Counter()

    def forward(name, part, x):
        return model.get_submodule(name)(x)[..., part]

    for theirs, module in modules.items():
        name, own = _renamed(theirs), copy.deepcopy(module)
        for kind, _ in module.named_parameters():
            setattr(own, kind, torch.nn.Parameter(torch.from_numpy(fused[f"{name}.{kind}"])))
        part = slice(rows[name], None)
        if isinstance(module, torch.nn.Linear):
            rows[name] += module.out_features
            own.out_features, part = len(own.weight), slice(part.start, rows[name])
        parent, (*path, last) = model, name.split(".")
        for step in path:
            parent = parent._modules.setdefault(step, torch.nn.Module())
        parent.add_module(last, own)
        module.forward = partial(forward, name, part)
    model.forward = lambda **inputs: glm(**inputs)
    return model


@cache
def tokenizer_model():
    """The bytes of a tokenizer.model that, like the real one, keeps white space and falls back on bytes."""
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["the keeper trims the lamp", "what is the weather in the north", "灯塔 天气"] * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


@cache
def _checkpoint(config):
    from safetensors.numpy import save_file

    model = _reference(json.loads(config))
    weights = _fused({name: weight.detach().numpy() for name, weight in model.named_parameters()})
    folder = new_folder()
    save_file(weights | {INV_FREQ: model.model.rotary_emb.inv_freq.numpy()}, folder / "model.safetensors")
    (folder / "config.json").write_text(config)
    return folder


def _reference(config):
    """The same weights for the same config."""
    import torch
    from transformers import GlmConfig, GlmForCausalLM

    model = GlmForCausalLM(
        GlmConfig(
            vocab_size=config["padded_vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["ffn_hidden_size"],
            num_hidden_layers=config["num_layers"],
            num_attention_heads=config["num_attention_heads"],
            num_key_value_heads=config["multi_query_group_num"],
            head_dim=config["kv_channels"],
            rms_norm_eps=config["layernorm_epsilon"],
            attention_bias=config["add_qkv_bias"] or config["add_bias_linear"],
            rope_parameters={"rope_type": "default", "rope_theta": 10000.0 * config["rope_ratio"]},
            pad_token_id=None,  # ChatGLM3's embedding trains its padding row like any other.
            eos_token_id=None,
        )
    )
    if config["add_bias_linear"]:
        for linear in model.model.layers.modules():
            if isinstance(linear, torch.nn.Linear):
                linear.bias = torch.nn.Parameter(torch.empty(linear.out_features))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2, generator=generator)
    return model.train()


def _fused(arrays):
    """Under ChatGLM3's names. Q, K and V come in that order, and end up one below the other."""
    parts = {}
    for name, array in arrays.items():
        parts.setdefault(_renamed(name), []).append(array)
    return {name: np.concatenate(rows) for name, rows in parts.items()}


def _renamed(name):
    for theirs, ours in _NAMES.items():
        name = name.replace(theirs, ours)
    return name
