"""Whole runs of each objective: resuming, evaluation, exports, and the other commands."""

import json
import math
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers

import xsp
from tests.commands.adapters import train
from tests.commands.jobs import read_metrics, write_records
from tests.conftest import BACKENDS
from tests.objectives import cases, trl_reference
from tests.support import families
from tests.support.equal import assert_close
from tests.support.folders import tensors_in
from tests.support.tiny import write_chat_model
from xsp.commands.export import export
from xsp.commands.main import app
from xsp.config.load import as_arguments
from xsp.errors import InputError
from xsp.tools.check.request import Findings, validate
from xsp.tools.plan.extrapolation import Extrapolation, kinds_of
from xsp.train.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ONE_OF_EACH = ["sft", "dpo", "reward", "grpo", "jsd", "top_k"]


@pytest.fixture
def job_of(tmp_path, monkeypatch):
    def arguments(name, **changes):
        write_records(data := tmp_path / f"{name}.jsonl", cases.VARIANTS[name].records)
        shutil.copy(data, held := tmp_path / "held.jsonl")
        config = trl_reference.config_of(name) | {"model.path": trl_reference.student(), "output.dir": tmp_path / "run"}
        config["data"] = {"path": data, "eval_path": held, "seq_len": 90}
        config["train"] = {"steps": 4, "global_batch": 2, "dtype": "float32"}
        return as_arguments(config | {"optim.lr": 0.003, "optim.eps": 1e-4} | changes)

    monkeypatch.setenv("XSP_BACKEND", "torch-cpu")
    return arguments


def command(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        app(list(map(str, arguments)), prog_name="xsp")
    out, errors = capsys.readouterr()
    assert stop.value.code == 0, out + errors
    return json.loads(out) if "--json" in arguments else out


def results(run):
    return [{key: x for key, x in line.items() if "loss" in key or "rewards" in key} for line in read_metrics(run)]


@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH[:2], *(pytest.param(n, marks=pytest.mark.long) for n in ONE_OF_EACH[2:])]
)
def test_a_run_resumes_on_another_layout_and_backend(job_of, tmp_path, monkeypatch, name):
    train([*job_of(name), "output.save_every=2"])
    monkeypatch.setenv("XSP_BACKEND", BACKENDS[-1])
    start = f"train.resume={tmp_path}/run/checkpoints/step-2"
    xsp.fit({}, *job_of(name), start, f"output.dir={tmp_path}/again", "parallel.sp=2")
    for ours, theirs in zip(results(tmp_path / "again"), results(tmp_path / "run"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    assert_close(*({k: x.numpy() for k, x in tensors_in(tmp_path / run / "final").items()} for run in ("again", "run")))


def test_dpo_starts_at_ln_2_and_resumes_with_the_stored_reference_or_computes_it_again(
    job_of, tmp_path, monkeypatch, capsys
):
    job, run = [*job_of("dpo"), "output.save_every=2"], tmp_path / "run"
    train(job)
    first, stored = results(run), {file: file.read_bytes() for file in (run / "reference").iterdir()}
    assert first[0]["loss"] == pytest.approx(math.log(2))
    assert (first[-1]["eval_rewards/accuracies"], len(stored)) == (1, 2)
    again = [*job, f"train.resume={run}/checkpoints/step-2"]
    with monkeypatch.context() as patch:
        patch.delattr(Trainer, "log_probs")
        train(again)
    assert results(run) == first
    next(iter(stored)).write_bytes(b"cut")
    train(again)
    assert "is corrupt" in capsys.readouterr().err
    assert (results(run), {file: file.read_bytes() for file in stored}) == (first, stored)


def test_another_objective_or_teacher_does_not_resume_a_run_but_a_moved_teacher_does(job_of, tmp_path, capsys):
    job = job_of("jsd")
    train(job)
    moved = shutil.copytree(trl_reference.teacher(), tmp_path / "moved")
    assert "already finished" in command(capsys, "train", *job, f"objective.teacher={moved}")
    for change, words in [(f"teacher={trl_reference.student()}", "teacher's config"), ("jsd_beta=0.4", "was 0.3")]:
        with pytest.raises(InputError, match=words):
            xsp.fit({}, *job, f"objective.{change}")


def scores_of(model):
    with torch.no_grad():
        rows = [pair["prompt_ids"] + pair[side] for side in ("chosen_ids", "rejected_ids") for pair in cases.PAIRS]
        return (
            torch.cat([model.eval()(input_ids=torch.tensor([row])).logits[0] for row in rows])
            .view(2, -1)
            .mean(1)
            .tolist()
        )


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3"])
@pytest.mark.parametrize("lora", [0, 2])
def test_transformers_gives_an_exported_reward_model_the_same_scores(job_of, tmp_path, family, lora):
    base, run = trl_reference.student() if family == "llama" else families.checkpoint(family), tmp_path / "run"
    train(job_of("reward", **{"model.path": base, "lora.rank": lora}))
    export(str(run), str(tmp_path / "merged"), merged=True)
    load = partial(transformers.AutoModelForSequenceClassification.from_pretrained, experts_implementation="eager")
    last = read_metrics(run)[-1]
    expected = pytest.approx([last["eval_rewards/chosen"], last["eval_rewards/rejected"]], rel=1e-4, abs=1e-6)
    assert scores_of(load(tmp_path / "merged")) == expected
    if lora:
        assert scores_of(peft.PeftModel.from_pretrained(load(base, num_labels=1), run / "final")) == expected
    train(job_of("reward", **{"model.path": tmp_path / "merged", "output.dir": tmp_path / "more"}))
    first = read_metrics(tmp_path / "more")[0]
    assert [first["rewards/chosen"], first["rewards/rejected"]] == expected


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_check_plan_and_data_accept_it(job_of, capsys, name):
    job, layout = job_of(name), ["parallel={sp: 2, pp: 2}", "--target", "a100", "--json"]
    assert command(capsys, "check", *job, *layout)["problems"] == []
    assert command(capsys, "check", *job, "data.path=none.jsonl", *layout)["problems"] == []
    assert command(capsys, "plan", *job, *layout)["memory"]["peak"] > 0
    samples = command(capsys, "data", *job, "--json")["samples"]
    assert samples[1]["location"].endswith("line 1, rejected" if name in ("dpo", "reward") else "line 2")


def test_the_search_counts_a_teachers_memory_as_the_dry_run_does(job_of):
    request = validate([*job_of("jsd"), "train.global_batch=1"], None, "a100", Findings())
    estimate, pack = Extrapolation(request, kinds_of(request.model)), request.largest_micro_batch()
    run = request.dry_run(0).run(request.model, request.config, request.dtype, [pack])
    assert run.teacher_bytes > 0.1 * run.peak.total
    assert estimate.memory(estimate.measure(pack)) == [pytest.approx(run.peak.total, rel=0.05)]


@pytest.mark.parametrize("name", ["dpo", *(pytest.param(n, marks=pytest.mark.long) for n in ONE_OF_EACH if n != "dpo")])
def test_parity_finds_the_frameworks_equal(job_of, capsys, name):
    assert "equal" in command(capsys, "parity", *job_of(name), "--backends", ",".join(BACKENDS)).lower()


def test_a_teacher_with_another_tokenizer_is_rejected(job_of, tmp_path):
    for name in ("student", "teacher"):
        write_chat_model(tmp_path / name)
    rules = json.loads((file := tmp_path / "teacher/tokenizer.json").read_text())
    rules["model"]["vocab"] = {token: 255 - number for token, number in rules["model"]["vocab"].items()}
    file.write_text(json.dumps(rules))
    with pytest.raises(InputError, match="needs models that share a tokenizer"):
        train(job_of("jsd", **{"model.path": tmp_path / "student", "objective.teacher": file.parent}))
