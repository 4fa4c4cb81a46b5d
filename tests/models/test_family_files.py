"""The checkpoints, exports and adapters of each family, against what transformers and PEFT read and write."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.commands.adapters import finish, logits, prepared, train
from tests.commands.jobs import read_metrics
from tests.models.test_family_layouts import adapter_of
from tests.support import experts, fp8, jobs, reference
from tests.support.families import SETTINGS, WITH_EXPERTS, checkpoint
from tests.support.folders import loaded, opened, tensors_in
from xsp.commands.export import export
from xsp.errors import InputError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.filterwarnings("error:.*missing adapter"),
]
STACKED = ("gpt_oss", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe")


def with_adapter(family, folder):
    return peft.PeftModel.from_pretrained(reference.load(checkpoint(family)), folder)


@pytest.mark.parametrize("family", SETTINGS)
def test_transformers_loads_an_export_with_every_weight_unchanged(job, family):
    finish([*job, f"model.path={checkpoint(family)}"])
    base, exported = reference.load(checkpoint(family)), loaded("run/final")
    torch.testing.assert_close(exported.state_dict(), base.state_dict(), rtol=0, atol=0)
    for weight in (*exported.parameters(), *base.parameters()):  # A matmul's rounding depends on the memory layout.
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    torch.testing.assert_close(logits(exported), logits(base), rtol=0, atol=0)


@pytest.mark.parametrize("family", SETTINGS)
def test_the_tensors_as_transformers_5_holds_them_in_memory_load_too(tmp_path, family):
    reference.load(checkpoint(family)).save_pretrained(tmp_path, save_original_format=False)
    usual, other = opened(checkpoint(family)), opened(tmp_path)
    for name in usual.shapes.keys() - usual.passthrough.keys():
        assert (other.read(name) == usual.read(name)).all(), name


@pytest.mark.parametrize("family", SETTINGS)
def test_pefts_adapter_survives_an_export_and_a_merge(job, family):
    wanted = logits(with_adapter(family, adapter_of(family)))
    finish([*job, f"model.path={checkpoint(family)}", f"lora.path={adapter_of(family)}"])
    export("run", "merged", merged=True)
    for model in (with_adapter(family, "run/final"), loaded("merged")):
        torch.testing.assert_close(logits(model), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, "") for family in ("gemma3", "qwen2_5_vl", *WITH_EXPERTS) if family != "kimi_k2"),
        ("mixtral", "targets: [gate, w1, layers.0.self_attn.q_proj]"),
        ("minimax_m2", "targets: [w2], also_train: [gate]"),
        ("glm4_moe", "targets: [gate_up_proj]"),
        ("qwen3_next", "targets: [gate_up_proj, down_proj], rank_pattern: {layers.1.mlp.experts.down_proj: 1}"),
        ("gpt_oss", "targets: [gate_proj, up_proj, router], alpha_pattern: {gate_up_proj: 40}"),
        ("gemma3", "targets: [lm_head, q_proj], also_train: [model.norm]"),
    ],
)
def test_peft_computes_what_a_new_adapter_has_learnt_and_xsp_reads_it_back(job, family, lora):
    job += [f"model.path={checkpoint(family)}", "optim.lr=0.05", "optim.warmup=0", "train.steps=1"]
    train([*job, f"lora={{rank: 2, dropout: 0.1, {lora}}}"])
    export("run", "merged", merged=True)
    learnt = logits(loaded("merged"))
    assert (learnt - logits(reference.load(checkpoint(family)))).abs().max() > 0.05
    torch.testing.assert_close(logits(with_adapter(family, "run/final")), learnt, rtol=1e-4, atol=1e-4)
    finish([*job, "lora.path=run/final", "output.dir=again"])
    torch.testing.assert_close(*(load_file(f"{run}/final/adapter_model.safetensors") for run in ("run", "again")))


def test_rslora_scales_each_stack_by_its_own_rank(job):
    start = reference.adapter(checkpoint("qwen2_moe"), use_rslora=True)
    finish([*job, f"model.path={checkpoint('qwen2_moe')}", f"lora.path={start}"])
    torch.testing.assert_close(*(logits(with_adapter("qwen2_moe", folder)) for folder in ("run/final", start)))


@pytest.mark.parametrize(
    ("family", "lora", "words"),
    [
        ("gpt_oss", "targets: [up_proj]", "Match both, or neither"),
        ("mixtral", "targets: [w1, w3, gate_up_proj]", "which PEFT cannot combine"),
        ("mixtral", "rank_pattern: {q_proj: 1}", "matches no adapted weight of routed experts"),
        ("mixtral", "targets: [w2], alpha_pattern: {'(': 1}", "not a valid regular expression"),
    ],
)
def test_lora_settings_that_peft_could_not_store_are_rejected(job, family, lora, words):
    with pytest.raises(InputError, match=words):
        prepared([*job, f"model.path={checkpoint(family)}", f"lora={{rank: 2, {lora}}}"])


@pytest.mark.parametrize("family", STACKED)
def test_an_export_stacks_the_experts_as_the_vendor_does_also_if_some_are_frozen(job, tmp_path, family):
    finish([*job, f"model.path={checkpoint(family)}", "model.freeze=experts.*.up_proj"])
    stacks = {
        name.partition("layers.1.mlp.experts.")[2]: x.shape for name, x in tensors_in(tmp_path / "run/final").items()
    }
    transposed = family in ("gpt_oss", "qwen3_vl_moe")
    assert (stacks["gate_up_proj"], stacks["down_proj"]) == (((8, 22, 32), (8, 32, 11)), ((8, 32, 22), (8, 11, 32)))[
        transposed
    ]
    torch.testing.assert_close(
        loaded("run/final").state_dict(), loaded(checkpoint(family)).state_dict(), rtol=0, atol=0
    )


@pytest.fixture
def mxfp4(tmp_path):
    """A gpt-oss checkpoint with random MXFP4 experts, and one with the values that transformers decodes from them."""
    base = reference.checkpoint("gpt_oss", **SETTINGS["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96})
    packed, plain = (load_file(base / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if re.search("experts.*_proj$", name)]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return fp8.rewritten(base, tmp_path / "packed", packed, quantization_config=quantization), plain


def test_mxfp4_experts_are_dequantized_as_in_transformers(job, tmp_path, mxfp4):
    folder, plain = mxfp4
    finish([*job, f"model.path={folder}"])
    torch.testing.assert_close(tensors_in(tmp_path / "run/final"), plain, rtol=0, atol=0)
    assert "quantization_config" not in json.loads((tmp_path / "run/final/config.json").read_text())
    part = opened(folder).read("model.layers.1.mlp.experts.5.down_proj.weight", (slice(3, 9), slice(48, 90)))
    assert (part == plain["model.layers.1.mlp.experts.down_proj"][5, 48:90, 3:9].T.numpy()).all()


def test_mxfp4_without_its_scales_is_rejected(mxfp4):
    tensors = load_file(file := mxfp4[0] / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    save_file(tensors, file)
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.experts\.down_proj_scales is missing"):
        opened(mxfp4[0])


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_stacked_fp8_experts_are_dequantized(job, tmp_path, family):
    finish([*job, f"model.path={checkpoint(family)}", "output.dir=stacked"])
    stored, plain = (tensors_in(tmp_path / "stacked/final") for _ in range(2))
    for name in [name for name in plain if ".experts." in name]:
        parts = zip(*map(fp8.quantize, plain[name]), strict=True)
        stored[name], stored[f"{name}_scale_inv"], plain[name] = map(torch.stack, parts)
    folder = fp8.rewritten(tmp_path / "stacked/final", tmp_path / "fp8", stored, quantization_config=fp8.CONFIG)
    finish([*job, f"model.path={folder}"])
    torch.testing.assert_close(tensors_in(tmp_path / "run/final"), plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma3", "rope_scaling: {factor: 9.0}, rope_local_base_freq: 7, tie_word_embeddings: false"),
        ("gemma3_text", "rope_scaling: null, rope_theta: 9"),
        ("olmo3", "rope_parameters: {sliding_attention: {rope_theta: 7}}"),
        ("qwen2_5_vl", "rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16}"),
        ("glm4_moe_lite", "num_hidden_layers: 1"),
    ],
)
def test_an_export_with_overrides_computes_what_xsp_trained(job, family, overrides):
    trainer = finish([*job, f"model.path={checkpoint(family)}", f"model.overrides={{{overrides}}}"])
    step = [[jobs.documents(23)]]
    loss = trainer.forward_backward(*jobs.micro_batches(trainer.mesh, step)).loss
    assert loss == pytest.approx(reference.gradients("run/final", step).loss, rel=1e-5)
    assert loss != pytest.approx(reference.gradients(checkpoint(family), step).loss, rel=1e-5)


def test_the_metrics_have_the_load_of_the_busiest_expert(job, tmp_path):
    train([*job, f"model.path={experts.lopsided()}", "train.steps=1"])
    assert [line["expert_load"] for line in read_metrics(tmp_path / "run")] == [4.0]
