import re

import peft
import pytest
import torch
import transformers

import xsp
from tests.support import reference
from tests.support.jobs import documents
from xsp_torch.transformers import sequence_parallel

pytestmark = pytest.mark.slow

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 16}
DECODER = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
UNSUPPORTED = [
    ("qwen3_5_text", {}, "model.layers.0.linear_attn (Qwen3_5GatedDeltaNet) mixes tokens"),
    ("lfm2", {"layer_types": ["full_attention", "conv"]}, "model.layers.1.conv (Lfm2ShortConv) mixes tokens"),
    ("mamba", {}, "backbone.layers.0.mixer (MambaMixer) mixes tokens"),
    ("bloom", {}, "transformer.h.0.self_attention (BloomAttention) mixes tokens"),
    ("gemma2", {}, "model.layers.0.self_attn (Gemma2Attention) changes attention's scores through 'softcap'"),
    ("llama4_text", LLAMA4, "its config has attn_temperature_tuning=True"),
    ("llama4_text", LLAMA4 | {"attn_temperature_tuning": False}, "(Llama4TextAttention) has a mask other than"),
    ("doge", {}, "(DogeAttention) uses a [tokens, tokens] attention mask"),
    ("llama", {"is_causal": False}, "(LlamaAttention) has a mask other than the causal"),
    ("blenderbot-small", DECODER, "depends on a token's neighbours or its index in the row"),
    ("roberta", {"is_decoder": True}, "its forward does not count positions from 0"),
]


def build(family="llama", kind=transformers.AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    sizes = reference.SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}
    return kind.from_config(transformers.AutoConfig.for_model(family, **sizes, **config))


def rejected(message):
    return pytest.raises(xsp.InputError, match=re.escape(message))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "config", "message"), UNSUPPORTED, ids=[family for family, _, _ in UNSUPPORTED])
def test_a_layer_that_cannot_be_split_is_named_and_the_model_is_left_as_it_was(mesh, family, config, message, dtype):
    model = build(family, **config).to(dtype)
    before = model.config._attn_implementation
    with rejected(message):
        sequence_parallel(model, mesh)
    assert (model.config._attn_implementation, model.training) == (before, True)
    assert model(torch.tensor([[5, 6, 7]], device=model.device), use_cache=False).logits.isfinite().all()


class Smoothed(torch.nn.Module):
    """A layer that mixes tokens, but whose zero-initialized weight hides that in the output."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.weight * x.mean(1, keepdim=True)


def test_a_users_own_layer_that_mixes_tokens_is_named(mesh):
    model = build()
    model.model.layers[1].mlp = Smoothed()
    with rejected(
        "LlamaForCausalLM does not support sequence parallelism, because model.layers.1.mlp (Smoothed) mixes tokens"
    ):
        sequence_parallel(model, mesh)


class BatchNorm(torch.nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def test_a_layer_that_mixes_tokens_only_in_training_is_named_and_keeps_its_statistics(mesh):
    model = build().eval()
    model.model.layers[1].mlp = norm = BatchNorm(model.config.hidden_size).eval()
    with rejected("model.layers.1.mlp (BatchNorm) mixes tokens"):
        sequence_parallel(model, mesh)
    assert not any([norm.training, norm.running_mean.any(), norm.num_batches_tracked])


def test_the_probe_allows_dropout_and_leaves_the_random_numbers_alone(mesh):
    model = peft.get_peft_model(
        build("phi3", resid_pdrop=0.5, pad_token_id=0), peft.LoraConfig(target_modules="all-linear")
    )
    before = torch.get_rng_state()
    sequence_parallel(model, mesh)
    assert torch.equal(torch.get_rng_state(), before)


def on_meta():
    with torch.device("meta"):
        return build()


def with_a_prompt():
    return peft.get_peft_model(build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: build(kind=transformers.AutoModel),
            "LlamaModel does not support sequence parallelism, because it is not a causal language",
        ),
        (lambda: torch.compile(build()), "OptimizedModule is neither"),
        (lambda: "a/name", "str is neither"),
        (on_meta, "model.embed_tokens.weight is on the meta device"),
        (with_a_prompt, "its adapter (PromptTuningConfig) adds or looks for tokens"),
    ],
)
def test_other_kinds_of_model_are_rejected(mesh, make, message):
    with rejected(message):
        sequence_parallel(make(), mesh)


def test_mindspore_is_rejected(monkeypatch):
    monkeypatch.setenv("XSP_BACKEND", "mindspore-cpu")
    with rejected("run on torch, not on mindspore-cpu"):
        sequence_parallel(build(), xsp.init())


def test_attention_dropout_is_rejected_only_in_training(mesh):
    model = build(attention_dropout=0.1)
    parallel = sequence_parallel(model, mesh)
    with rejected("LlamaAttention uses attention dropout of 0.1"):
        parallel.loss(parallel.batch(documents(5)))
    model.eval()
    assert parallel.loss(parallel.batch(documents(5))).isfinite()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_attn_implementation("sdpa"),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")),
    ],
    ids=["attention", "adapter"],
)
def test_a_model_that_has_changed_since_the_call_is_rejected(mesh, change):
    model = build()
    parallel = sequence_parallel(model, mesh)
    change(model)
    with rejected("have changed since sequence_parallel"):
        parallel.loss(parallel.batch(documents(5)))


def test_direct_training_calls_and_wrong_batches_are_rejected(mesh):
    model = build()
    parallel = sequence_parallel(model, mesh)
    with rejected("a direct call would not split its tokens"):
        model(torch.tensor([[5, 6, 7]], device=parallel.device))
    model.model.requires_grad_(False)
    with rejected("a direct call would not split its tokens"):
        model(torch.tensor([[5, 6, 7]], device=parallel.device))
    with rejected("For one batch, write count_targets([batch])"):
        parallel.count_targets(parallel.batch(documents(5)))
    with rejected("The batch must come from parallel.batch(...), not be a list"):
        parallel.loss(documents(5))
    with rejected("batch: the token id 96 is outside the vocabulary of 96"):
        parallel.batch([{"input_ids": [96, 1]}])
