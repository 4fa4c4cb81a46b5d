"""Whole runs with `parallel.balance`: evaluation, blends, resuming and DPO's reference."""

import shutil
from unittest import mock

import numpy as np
import pytest

from tests.checkpoint import runs
from tests.checkpoint.runs import Command
from tests.commands.jobs import read_metrics, write_records
from tests.data.indexed import write_indexed
from tests.objectives.cases import PAIRS
from tests.support import jobs, reference
from xsp.api.backend import Device

pytestmark = pytest.mark.slow


def fast_network():
    return mock.patch.object(Device, "hardware", jobs.FAST_NETWORK)


@pytest.mark.parametrize("data", ["blend", "megatron", "dpo"])
def test_a_balanced_run_equals_a_plain_one_and_resumes_it(ranks, tmp_path, data):
    records = jobs.documents(60, 3, 5, 8, 2, 7, 9, 50, 4, 6, 11, 3)
    write_records(first := tmp_path / "first.jsonl", PAIRS * 2 if data == "dpo" else records)
    write_records(second := tmp_path / "second.jsonl", [each | {"loss_weights": 2} for each in records[::2]])
    write_indexed(tmp_path / "indexed", [each["input_ids"] for each in records])
    settings = {
        "blend": [f"data.path=[2, {first}, 1, {second}]", "data.seq_len=64"],
        "megatron": [f"data.path={tmp_path / 'indexed'}", "data={seq_len: 64, predict_next_document: true}"],
        "dpo": [f"data.path={first}", "objective.name=dpo", "data.seq_len=100"],
    }[data]
    job = [f"model.path={reference.checkpoint()}", *settings, "parallel={dp: 2, zero: 3}", "output.save_every=2"]
    job += ["train={steps: 4, dtype: float32}", "optim={lr: 1e-3, eps: 1e-4}"]
    job += [f"data.eval_path={shutil.copy(first, tmp_path / 'held.jsonl')}"] * (data != "megatron")
    variants = {
        "none": ["parallel.balance=none"],
        "auto": [],
        "resumed": [f"train.resume={tmp_path}/none/checkpoints/step-2"],
    }
    commands = [
        Command([*job, *more, f"output.dir={tmp_path / n}"], fast_network, None) for n, more in variants.items()
    ]
    assert [(ending.status, ending.text * ending.status) for ending in ranks(runs.run_all, commands, dp=2)[0]] == [
        (0, "")
    ] * 3
    plain, balanced, resumed = (read_metrics(tmp_path / name) for name in variants)
    assert sum(line["bytes_sent"] for line in balanced) > sum(line["bytes_sent"] for line in plain)
    for key in ("loss", "grad_norm", "tokens", "eval_loss"):
        for lines in (balanced, resumed):
            np.testing.assert_allclose(*([line.get(key, 0) for line in own] for own in (lines, plain)), rtol=1e-4)
