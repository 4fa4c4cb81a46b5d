import re
import shutil
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.commands.jobs import CONFIG, DOCUMENTS, read_metrics, succeed
from xsp.commands.train import train
from xsp.families import build_model
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.flops import Flops
from xsp.run.tensorboard import begin_events


@pytest.fixture
def one_rank(monkeypatch):
    """As a launcher's only rank, the job runs in this process."""
    for name, value in {"XSP_BACKEND": "torch-cpu", "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)


def plotted(run, tag):
    """As the files have them, without a viewer's dropping of repeats."""
    events = [event for file in (run / "tensorboard").iterdir() for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


@pytest.mark.usefixtures("one_rank")
def test_a_known_device_gets_its_mfu_logged_and_shown(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("xsp.api.backend.Device.card_name", "NVIDIA A100-SXM4-80GB")
    train(job)
    flops = Flops.of(build_model(HFConfig(CONFIG, "config.json"))).step(np.array(list(map(len, DOCUMENTS))), 29)
    for line in read_metrics(tmp_path / "run"):
        assert line["mfu"] * line["seconds"] * 19.5e12 == pytest.approx(flops)
        assert line["tokens_per_second"] * line["seconds"] == pytest.approx(32)
    assert len(re.findall(r"tokens/s  MFU \d+\.\d%  ", capsys.readouterr().out)) == 3
    assert not (tmp_path / "run" / "tensorboard").exists()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("setting", ["output.tensorboard=true", "output.report_to=tensorboard"])
def test_tensorboard_has_each_step_once_after_a_resume(job, tmp_path, setting):
    run, job = tmp_path / "run", [*job, setting, "output.save_every=2"]
    train(job)
    shutil.rmtree(run / "final")  # as if killed after step 3, with step 2 saved
    train(job)
    assert (run / "checkpoints").exists()
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3]
    for tag in ("loss", "seconds"):
        assert plotted(run, tag) == [(line["step"], pytest.approx(line[tag])) for line in read_metrics(run)]


def test_tensorboard_skips_corrupt_lines_of_the_metrics(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 3}\n\xff\n\n[]\n{"step": 2, "loss": 2}\n')
    begin_events(tmp_path / "tensorboard", tmp_path / "metrics.jsonl")
    assert plotted(tmp_path, "loss") == [(1, 3), (2, 2)]


@pytest.mark.parametrize(
    ("setting", "extra"),
    [("tensorboard=true", "tensorboard"), ("report_to=tensorboard", "tensorboard"), ("report_to=wandb", "wandb")],
)
def test_a_missing_tracker_is_rejected_before_the_data_is_read(job, train_here, monkeypatch, setting, extra):
    for module in ("tensorboard.compat.proto.event_pb2", "wandb"):
        monkeypatch.setitem(sys.modules, module, None)
    status, _, errors = train_here(*job, "data.path=missing.jsonl", f"output.{setting}")
    assert (status, f"extra '{extra}'" in errors) == (2, True)


@pytest.mark.slow
def test_tensorboards_writer_imports_no_framework():
    code = "import sys, xsp.run.tensorboard as t; t.require_tensorboard(''); print(*sys.modules)"
    assert not {"torch", "mindspore", "tensorflow"} & set(succeed([sys.executable, "-c", code]).stdout.split())
