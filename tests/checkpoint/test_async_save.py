"""`output.async_save`, on two ranks."""

import threading
from functools import partial
from unittest import mock

import pytest

import xsp
from tests.checkpoint import runs
from tests.checkpoint.runs import Command
from tests.commands.jobs import write_job
from tests.support.experts import deepseek
from xsp.checkpoint.shards import write_rank_file
from xsp.train.trainer import Trainer

pytestmark = pytest.mark.slow
ASYNC = "output.async_save=true"


def slow_until(step):
    """Hold back every write until `step` has updated the weights. A blocking save would never get there."""
    reached, update = threading.Event(), Trainer.update

    def noting(trainer, *arguments):
        update(trainer, *arguments)
        if trainer.optimizer_steps == step:
            reached.set()

    def write(*arguments):
        assert reached.wait(60)
        return write_rank_file(*arguments)

    return runs.both(mock.patch.object(Trainer, "update", noting), mock.patch(runs.WRITE, write))


@pytest.fixture
def job(tmp_path):
    """It has an expert bias, which changes in place like the optimizer state."""
    settings = "parallel.ep=2", "moe.bias_rate=0.01", "output={save_every: 2, keep: 9}"
    return lambda name, *more: [*runs.job_of(deepseek(), tmp_path, *settings, *more), f"output.dir={tmp_path / name}"]


def test_training_goes_on_during_the_write_and_the_files_are_those_of_a_blocking_save(ranks, job, tmp_path):
    commands = [job("blocking"), Command(job("async", ASYNC, "optim.offload=true"), partial(slow_until, 4), None)]
    assert [ending.status for ending in ranks(runs.run_all, commands, dp=2)[0]] == [0, 0]
    assert runs.checkpoints(tmp_path / "async") == ["step-2", "step-4"]
    ours, theirs = (
        {name: data for name, data in runs.files(tmp_path / run).items() if name.endswith(".safetensors")}
        for run in ("async", "blocking")
    )
    assert (len(ours), ours == theirs) == (5, True)


def test_a_failed_write_stops_all_ranks_and_leaves_no_part_and_sigterm_completes_the_save(ranks, job, tmp_path):
    commands = [
        Command(job("full", ASYNC), partial(runs.disk_full_after, 1)),
        Command(job("stopped", ASYNC), partial(runs.sigterm_in, 3)),
    ]
    for full, stopped in ranks(runs.run_all, commands, dp=2):
        assert (full.status, stopped.status) == (1, 143)
        assert "cannot save step 4" in full.text
        assert "step 2 is complete" in full.text
    assert [runs.checkpoints(tmp_path / run) for run in ("full", "stopped")] == [["step-2"], ["step-2", "step-3"]]


def test_on_save_sees_each_complete_checkpoint_in_order(tmp_path, monkeypatch):
    class Saved(xsp.Callback):
        def on_save(self, step, folder):
            seen.append((step, (folder / "manifest.json").exists()))

    seen = []
    monkeypatch.setenv("XSP_BACKEND", "torch-cpu")
    xsp.fit({}, *write_job(tmp_path), ASYNC, "output.save_every=1", callbacks=[Saved()])
    assert seen == [(1, True), (2, True), (3, True)]
