"""The files of DeepSeek-V3 and Qwen3-MoE: the published configs and checkpoints, and xsp's exports."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import xsp
from tests.commands.adapters import prepared
from tests.commands.jobs import DOCUMENTS, XSP, read_metrics, succeed
from tests.support import fp8, reference
from tests.support.experts import BIAS, deepseek, qwen3_moe
from tests.support.folders import loaded, opened, tensors_in
from tests.support.published import DEEPSEEK_V3, QWEN3_30B_A3B
from xsp.errors import InputError
from xsp.families import build_model
from xsp.hub.config.hf_config import HFConfig
from xsp.run.export import write_result

RECORDS = [{"input_ids": ids} for ids in DOCUMENTS]


@pytest.mark.parametrize(
    ("config", "billions"), [(DEEPSEEK_V3, 671.0), (QWEN3_30B_A3B, 30.5)], ids=["deepseek", "qwen"]
)
def test_the_published_configs_give_the_tensors_of_transformers(config, billions):
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config | {"auto_map": {}})
        )
    blanks = {name: np.broadcast_to(False, tensor.shape) for name, tensor in theirs.state_dict().items()}
    model = build_model(HFConfig(config, "config.json"))
    assert model.shapes == {name: blank.shape for name, blank in reference.unstacked(blanks).items()}
    assert round(model.parameter_count / 1e9, 1) == billions


def test_two_names_for_the_count_of_experts_must_agree():
    with pytest.raises(InputError, match="num_local_experts is 64: it is another name for num_experts"):
        build_model(HFConfig(QWEN3_30B_A3B | {"num_local_experts": 64}, "config.json"))


@pytest.mark.parametrize("family", [deepseek, qwen3_moe])
def test_stacked_experts_are_read_as_separate_ones_are(family, tmp_path):
    reference.load(family()).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    stacked, separate = opened(tmp_path), opened(family())
    assert stacked.shapes == separate.shapes
    for name in separate.shapes:
        np.testing.assert_array_equal(stacked.read(name, (slice(2, 7),)), separate.read(name, (slice(2, 7),)))


def test_stacks_that_do_not_fit_are_rejected(tmp_path):
    tensors, name = reference.load(qwen3_moe()).state_dict(), "model.layers.1.mlp.experts.down_proj"
    cases = {
        "is FP8, but config.json has no quantization_config": tensors[name].to(torch.float8_e4m3fn),
        r"is F32 \[8, 11, 32\]. The config needs \[8, 32, 11\]": tensors[name].mT.contiguous(),
        r"is F32 \[7, 32, 11\]": tensors[name][:7],
    }
    for number, (words, stack) in enumerate(cases.items()):
        with pytest.raises(InputError, match=words):
            opened(fp8.rewritten(qwen3_moe(), tmp_path / str(number), tensors | {name: stack}))


def as_published(folder):
    """Write DeepSeek-V3 as it is published: in FP8, with a multi-token-prediction layer after the last one."""
    tensors = load_file(deepseek() / "model.safetensors")
    tensors |= {name.replace("layers.1.", "layers.2."): t.clone() for name, t in tensors.items() if "layers.1." in name}
    tensors |= {"model.layers.2.eh_proj.weight": torch.ones(32, 64)}
    config = {name: DEEPSEEK_V3[name] for name in ("num_nextn_predict_layers", "auto_map")}
    return fp8.copies(fp8.rewritten(deepseek(), folder / "full", tensors, **config), folder)[0]


def trained(arguments, steps):
    """Train in this process. Return the trainer, and its loss before each step."""
    job, pack = prepared(arguments), xsp.pack(RECORDS)
    trainer = job.trainer(xsp.init(), job.config.train.dtype)
    return trainer, [trainer.step([pack], pack.target_count, job.config.optim.lr).loss for _ in range(steps)]


@pytest.mark.parametrize("family", ["deepseek", "qwen3_moe"])
def test_an_export_gives_the_trained_loss_in_transformers(family, job, tmp_path):
    own = [f"model.path={as_published(tmp_path)}", "moe.bias_rate=0.1"]
    job += own if family == "deepseek" else [f"model.path={qwen3_moe()}"]
    (trainer, _), pack = trained([*job, "moe.balance_loss=0.01"], 1), xsp.pack(RECORDS)
    write_result(tmp_path / "final", prepared(job).base_model, trainer.export(), "float32")
    loss = trainer.forward_backward([pack], pack.target_count).loss
    assert reference.backward(loaded(tmp_path / "final"), RECORDS) == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_a_job_on_every_axis_exports_the_model_that_it_trained(job, tmp_path):
    job += [f"model.path={as_published(tmp_path)}", "train.dtype=bfloat16", "train.steps=2"]
    job += ["moe={bias_rate: 0.001, balance_loss: 0.01}", "optim={warmup: 0, schedule: constant}"]
    succeed([*XSP, "train", *job, "parallel={dp: 2, ep: 2, pp: 2, zero: 3}"])
    # A run logs no loss after its last update, so one rank takes the same steps and one more. Each lowers it by 30%.
    final, (_, losses) = tmp_path / "run/final", trained(job, 3)
    found = [line["loss"] for line in read_metrics(tmp_path / "run")] + [reference.backward(loaded(final), RECORDS)]
    assert found == pytest.approx(losses, rel=0.02)
    config = json.loads((final / "config.json").read_text())
    assert (config["num_nextn_predict_layers"], {"quantization_config", "auto_map"} & config.keys()) == (0, set())
    tensors = tensors_in(final)
    assert {name: t.dtype for name, t in tensors.items() if t.dtype != torch.bfloat16} == {BIAS: torch.float32}
    updates = (tensors[BIAS] - load_file(deepseek() / "model.safetensors")[BIAS]) / 0.001
    assert updates.abs().max().round() == 2
    torch.testing.assert_close(updates, updates.round(), rtol=0, atol=1e-3)
