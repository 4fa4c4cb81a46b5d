"""Comparisons of a sequence-parallel transformers model with the same model on one device."""

from functools import partial

import numpy as np
import pytest
import torch

import xsp
from tests.backends.transformers import split
from tests.support import reference
from tests.support.equal import assert_close, assert_equal, assert_errs_at_most_twice
from tests.support.jobs import documents, targets_at
from xsp_torch.transformers import sequence_parallel

pytestmark = pytest.mark.slow

DOCUMENTS = documents(23, 2, 9)
IDS = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "tied embeddings": {"tie_word_embeddings": True},
    "windows in some layers": {
        "family": "gemma3_text",
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "experts": {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "attention sinks": {"family": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "scaled logits": {"family": "granite", "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "capped logits": {"family": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    "a bias in the head": {"family": "phi", "qk_layernorm": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_every_gradient_are_equal_on_every_rank(ranks, name):
    model = reference.checkpoint(**MODELS[name], **IDS)
    for found in ranks(split.gradients, model, [[DOCUMENTS]], sp=3):
        assert_equal(found, reference.gradients(model, [[DOCUMENTS]]))


@pytest.mark.parametrize("prepare", [None, partial(split.shard, recompute=True)], ids=["plain", "FSDP2"])
@pytest.mark.parametrize("name", ["experts", "attention sinks"])
def test_the_routers_loss_is_that_of_all_ranks_tokens_in_one_batch(ranks, name, prepare):
    folder = reference.checkpoint(**MODELS[name], output_router_logits=True, router_aux_loss_coef=0.5, **IDS)
    step, model = [[documents(11, 11)], [documents(11, seed=1)]], reference.load(folder)
    ids = torch.tensor([document["input_ids"] for document in reference.flat(step)])
    (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
    assert_equal(ranks(split.gradients, folder, step, prepare, dp=2, sp=2)[1], split.result_of(model, loss.item()))


def test_a_model_with_sinks_still_generates_the_same(mesh):
    model, options = (
        reference.load(reference.checkpoint(**MODELS["attention sinks"], **IDS)).eval(),
        {"do_sample": False},
    )
    ids, mask = torch.tensor([[3, 3, 9, 8, 7, 6, 5], [4, 5, 6, 7, 8, 9, 10]]), torch.ones(2, 7)
    mask[0, :2], options = 0, options | {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}

    def generated():
        return [model.generate(ids[rows], attention_mask=mask[rows], **options).logits for rows in ([0, 1], [1])]

    before = generated()
    sequence_parallel(model, mesh)
    torch.testing.assert_close(generated(), before)


def test_dp_and_accumulation_give_one_mean_over_all_targets(ranks):
    step = [[documents(4), documents(10, seed=1)], [documents(21, seed=2), documents(20, 13, seed=3)]]
    model = reference.checkpoint()
    assert_equal(ranks(split.gradients, model, step, dp=2, sp=2)[3], reference.gradients(model, step))


@pytest.mark.parametrize("name", ["tied embeddings", "scaled logits"])
@pytest.mark.parametrize("other", [[], [targets_at(DOCUMENTS[2], ())]], ids=["no tokens", "no targets"])
def test_idle_ranks_take_part(ranks, name, other):
    model, step = reference.checkpoint(**MODELS[name], **IDS), [[documents(2), documents(7)], [other, other]]
    assert_equal(ranks(split.gradients, model, step, dp=2, sp=3)[2], reference.gradients(model, step))


def test_a_rope_that_follows_the_length_sees_all_of_it_on_every_rank(ranks):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, step = reference.checkpoint(max_position_embeddings=8, rope_parameters=rope), [[documents(30)]]
    assert_equal(ranks(split.gradients, model, step, sp=3)[0], reference.gradients(model, step))


def recompute(reentrant, model, _):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def compile_layers(model, _):
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")


def disturb_other_ranks(model, mesh):
    for weight in model.parameters():
        weight.data += mesh.rank


@pytest.mark.parametrize(
    "prepare",
    [
        partial(recompute, False),
        partial(recompute, True),
        pytest.param(compile_layers, marks=pytest.mark.long),
        disturb_other_ranks,
    ],
    ids=["recompute", "reentrant recompute", "compiled layers", "weights that differ between ranks"],
)
def test_a_users_preparations_change_nothing(ranks, prepare):
    model, step = reference.checkpoint(), [[DOCUMENTS, documents(5, 12, seed=1)]]
    assert_equal(ranks(split.gradients, model, step, prepare, sp=2)[1], reference.gradients(model, step))


@pytest.mark.parametrize("targets", ["all-linear", ("q_proj", "lm_head")])
def test_a_peft_adapters_gradients_are_equal(ranks, targets):
    model = reference.checkpoint()
    lora = reference.adapter(model, targets)
    found = ranks(partial(split.gradients, lora=lora), model, [[DOCUMENTS]], sp=3)[0]
    assert_equal(found, reference.gradients(model, [[DOCUMENTS]], lora=lora))


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"autocast": True}], ids=str)
def test_bfloat16_has_at_most_twice_the_error_of_one_device(ranks, options):
    model, step = reference.checkpoint(), [[documents(90, 2, 41)]]
    found = ranks(partial(split.gradients, **options), model, step, sp=2)[0]
    unsplit, exact = (reference.gradients(model, step, dtype) for dtype in ("bfloat16", "float32"))
    assert_errs_at_most_twice(found.grads, unsplit.grads, exact.grads)


def scores(mesh, folder):
    parallel = sequence_parallel(reference.load(folder), mesh)
    batch = parallel.batch(DOCUMENTS)
    tokens = {name: xsp.gather_tokens(getattr(parallel, name)(batch), batch) for name in ("logits", "log_probs")}
    found = tokens | {"documents": parallel.document_log_probs(batch)}
    return parallel.tiles_logits, {name: split.whole(values) for name, values in found.items()}


@pytest.mark.parametrize(("name", "tiled"), [("tied embeddings", True), ("capped logits", False)])
def test_logits_and_log_probabilities_are_equal(ranks, name, tiled):
    folder = reference.checkpoint(**MODELS[name], **IDS)
    rows = [torch.tensor(document["input_ids"]) for document in DOCUMENTS]
    logits = [reference.load(folder)(ids[None]).logits[0].detach() for ids in rows]
    picked = [
        np.append(x.log_softmax(1)[range(len(x) - 1), ids[1:]].numpy(), 0) for x, ids in zip(logits, rows, strict=True)
    ]
    expected = {"logits": torch.cat(logits).numpy(), "log_probs": np.concatenate(picked)}
    tiles_logits, found = ranks(scores, folder, sp=2)[1]
    assert tiles_logits == tiled
    assert_close(found, expected | {"documents": np.array(list(map(sum, picked)))}, 1e-5)


def test_the_loss_makes_no_logits_for_all_tokens(mesh, monkeypatch):
    model, rows, linear = reference.load(reference.checkpoint()), [], torch.nn.functional.linear
    parallel = sequence_parallel(model, mesh)

    def noting(x, weight, bias=None):
        rows.extend([x.shape[-2]] * (len(weight) == model.config.vocab_size))
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", noting)
    parallel.loss(parallel.batch(documents(301))).backward()
    assert rows == [0, 128, 128, 44]


def buffer_after_the_call(mesh, folder):
    model = reference.load(folder)
    model.register_buffer("bias_of_a_router", torch.full((2,), mesh.rank + 5.0))
    sequence_parallel(model, mesh)
    return model.bias_of_a_router.tolist()


def test_every_rank_takes_rank_0s_buffers(ranks):
    assert ranks(buffer_after_the_call, reference.checkpoint(), sp=2) == [[5, 5]] * 2


def partly_used(mesh, folder):
    model = reference.load(folder)
    model.sometimes, model.never = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    parallel = sequence_parallel(model, mesh)
    if mesh.rank:
        model.sometimes.sum().backward()
    parallel.sum_gradients()
    return model.sometimes.grad.tolist(), model.never.grad


def test_a_weight_that_only_some_ranks_used_is_summed_and_an_unused_one_keeps_no_gradient(ranks):
    assert ranks(partly_used, reference.checkpoint(), sp=3) == [([2, 2], None)] * 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_split_model_still_generates_and_saves_as_before(mesh, cache, tmp_path):
    model = reference.load(reference.checkpoint(**MODELS["windows in some layers"], **IDS)).to(mesh.ops.device).eval()
    ids = torch.tensor([[3, 3, 8, 9, 10, 11, 12], [20, 21, 22, 23, 24, 25, 26]], device=model.device)
    options = {"attention_mask": ids != 3, "max_new_tokens": 6, "cache_implementation": cache, "disable_compile": True}
    before = model.generate(ids, **options, return_dict_in_generate=True, output_logits=True)
    sequence_parallel(model, mesh)
    after = model.generate(ids, **options, return_dict_in_generate=True, output_logits=True)
    assert torch.equal(torch.stack(before.logits), torch.stack(after.logits))
    model.save_pretrained(tmp_path)
    assert "xsp" not in (tmp_path / "config.json").read_text()
