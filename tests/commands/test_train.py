import json
import os
import pty
import re
import sys
from contextlib import suppress

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.commands.jobs import (
    DOCUMENTS,
    XSP,
    complete,
    read_metrics,
    started,
    succeed,
    torchrun,
    write_records,
    write_weights,
)

PARTS = ["compute_seconds", "wait_seconds", "data_seconds"]
FIELDS = ["step", "loss", "grad_norm", "lr", "tokens", "targets", "seconds", *PARTS, "peak_memory", "bytes_sent"]
FIELDS += ["tokens_per_second"]


def reference_loss(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    rows = [torch.tensor([ids]) for ids in DOCUMENTS]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def assert_trained(folder):
    metrics = read_metrics(folder / "run")
    assert [list(line) for line in metrics] == [[*FIELDS, "backend", "layout"]] * 3
    assert [(line["step"], line["tokens"], line["targets"]) for line in metrics] == [(n, 32, 29) for n in (1, 2, 3)]
    assert [line["lr"] for line in metrics] == pytest.approx([0.01, 0.01, 0.005])
    assert all(line[name] > 0 for line in metrics for name in FIELDS)
    assert all(sum(line[name] for name in PARTS) == pytest.approx(line["seconds"]) for line in metrics)
    assert metrics[1]["bytes_sent"] == metrics[2]["bytes_sent"]
    assert metrics[0]["loss"] == pytest.approx(reference_loss(folder / "model"), rel=1e-5)
    assert metrics[0]["loss"] > metrics[1]["loss"] > metrics[2]["loss"] > reference_loss(folder / "run" / "final")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch-cpu", "mindspore-cpu"])
def test_two_ranks_train_a_model_that_transformers_loads(job, tmp_path, backend):
    (tmp_path / "model" / "generation_config.json").write_text('{"max_new_tokens": 7}')
    result = succeed([*XSP, "train", *job, "parallel.sp=2", "profile={steps: [1, 3], ranks: 1}"], XSP_BACKEND=backend)
    assert_trained(tmp_path)
    traced = sorted((tmp_path / "run" / "profile").glob("*/*"))
    assert [folder.parts[-2:] for folder in traced] == [("step-1", "rank-1"), ("step-3", "rank-1")]
    for folder in traced:
        (trace,) = folder.rglob("trace*.json")
        assert "matmul" in json.dumps(json.loads(trace.read_text())).lower()
    assert (tmp_path / "run" / "final" / "generation_config.json").read_text() == '{"max_new_tokens": 7}'
    assert result.stdout.count(f"{backend}, float32, 2 ranks (sp 2)") == 1
    assert re.findall(r"step (\d)/3  loss [\d.]+  [\d,]+ tokens/s  \d+:\d\d:\d\d left\n", result.stdout) == list("123")
    assert [line for line in result.stderr.splitlines() if not line.startswith("USDT:")] == []  # torch's profiler


@pytest.mark.slow
def test_under_torchrun_dp_follows_from_the_world_size(job, tmp_path):
    result = succeed([*torchrun(2), "train", *job])
    assert_trained(tmp_path)
    assert result.stdout.count("2 ranks (dp 2)") == result.stdout.count("Finished") == 1


@pytest.mark.slow
def test_a_finished_run_is_described_by_a_config_that_names_the_same_job(job, tmp_path, train_here):
    run = tmp_path / "[red]run:smile:"
    arguments = ["model.path=model", "model.init=random", "data.path=data.jsonl", f"output.dir={run.name}"]
    result = succeed([*XSP, "train", *arguments], cwd=tmp_path)
    assert f"The model is in {run / 'final'}\n" in result.stdout

    resolved = yaml.safe_load((run / "resolved.yaml").read_text())
    unresolved = [key for section in resolved.values() for key, value in section.items() if value == "auto"]
    assert unresolved == ["pp_layers", "attention", "ring", "zero_group", "balance", "resume"]
    record = json.loads((run / "run.json").read_text())
    assert (record["format"], record["backend"]) == (1, "torch-cpu")
    assert record["versions"].keys() >= {"xsp", "python", "numpy", "torch"}

    status, out, _ = train_here(str(run / "resolved.yaml"))
    assert (status, "already finished" in out) == (0, True)
    status, _, errors = train_here(str(run / "resolved.yaml"), "optim.lr=0.5")
    assert (status, "optim.lr was 1e-05, and is now 0.5" in errors) == (2, True)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("profile.steps=[2, 4]", "names step 4, but the job has 3 steps"),
        ("profile.ranks=1", "names rank 1, but the job has 1 rank"),
        ("profile.steps=0", "must be a step, counted from 1"),
        ("profile.steps=true", "must be a step, counted from 1"),
        ("profile.ranks=[]", "must be a rank, counted from 0"),
    ],
)
def test_a_trace_of_a_step_or_rank_that_the_job_lacks_is_rejected(job, train_here, setting, words):
    status, _, errors = train_here(*job, setting)
    assert (status, words in errors) == (2, True), errors


@pytest.mark.slow
def test_a_step_without_targets_has_no_loss_and_changes_no_weight(job, tmp_path):
    unlabelled = {"input_ids": DOCUMENTS[1], "labels": [-100] * len(DOCUMENTS[1])}
    write_records(tmp_path / "data.jsonl", [{"input_ids": DOCUMENTS[0]}, unlabelled])
    job += ["train.global_batch=1", "data.shuffle=false", "optim.schedule=constant", "optim.weight_decay=0.1"]
    succeed([*XSP, "train", *job, "train.steps=1"])
    again = succeed([*XSP, "train", *job, "train.steps=2", "train.resume=never"])

    run, earlier = tmp_path / "run", tmp_path / "run" / "previous" / "1"
    assert str(earlier) in again.stdout
    last = read_metrics(run)[1]
    assert (last["loss"], last["grad_norm"], last["tokens"], last["targets"]) == (0, 0, 7, 0)
    np.testing.assert_equal(*(load_file(folder / "final" / "model.safetensors") for folder in (run, earlier)))


@pytest.mark.slow
def test_a_loss_that_is_not_finite_ends_the_run_with_one_message(job, tmp_path):
    write_weights(tmp_path / "model", scale=np.nan)
    result = complete([*XSP, "train", *job, "parallel.sp=2"])
    assert result.returncode == 1
    assert re.fullmatch(r"xsp: Step 1 has loss nan .*\n", result.stderr)
    assert read_metrics(tmp_path / "run") == []
    assert not (tmp_path / "run" / "final").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(job):
    screen, terminal = pty.openpty()
    shown = b""
    with started([*XSP, "train", *job], stdout=terminal, TERM="xterm", COLUMNS="100", PYTHONUTF8="1") as process:
        os.close(terminal)
        with suppress(OSError):  # which is how Linux ends a terminal's output
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert process.wait() == 0
    assert re.search(r"step 3/3 .*━.* loss [\d.]+  [\d,]+ tokens/s  0:00:00 left", shown.decode())


def modules_imported_by(*arguments):
    result = complete([sys.executable, "-X", "importtime", "-m", "xsp", *arguments])
    return result, set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))


def test_help_imports_nothing_heavy():
    result, modules = modules_imported_by("--help")
    assert result.returncode == 0
    assert "train" in result.stdout
    assert "typer" in modules
    assert not modules & {"torch", "mindspore", "numpy", "huggingface_hub", "tokenizers"}


@pytest.mark.slow
def test_weights_of_the_wrong_shape_are_rejected_without_a_framework(job):
    result, modules = modules_imported_by("train", *job, "model.overrides.intermediate_size=48")
    assert result.returncode == 2
    assert re.search(r"^xsp: .*mlp\.\w+\.weight", result.stderr, re.MULTILINE | re.DOTALL)
    assert "numpy" in modules
    assert not modules & {"torch", "mindspore", "transformers"}
