"""Real ranks that stall, differ or run out of memory."""

import re
import signal
import sys
from contextlib import ExitStack

import pytest

from tests.commands.jobs import (
    XSP,
    complete,
    free_port,
    is_alive,
    ranks_after_step_2,
    read_metrics,
    started,
    succeed,
    torchrun,
)
from xsp.launch import Launch

pytestmark = pytest.mark.slow


def test_a_frozen_rank_is_named_with_the_call_that_it_missed(job):
    with started([*XSP, "train", *job, "parallel.sp=2", "train.steps=1000000", "train.timeout=8"]) as parent:
        ranks = ranks_after_step_2(parent)
        ranks[1].send_signal(signal.SIGSTOP)
        _, errors = parent.communicate()
    assert parent.returncode == 1
    assert not any(map(is_alive, ranks))
    assert re.fullmatch(
        r"xsp: After \d+ s: at .+, rank 1 did not arrive at the (all_\w+|send_recv) over .+ ranks 0-1\. .*\n", errors
    )


def test_a_frozen_job_of_one_rank_ends(job):
    with started([*XSP, "train", *job, "train.steps=1000000", "train.timeout=4"]) as parent:
        (rank,) = ranks_after_step_2(parent)
        rank.send_signal(signal.SIGSTOP)
        _, errors = parent.communicate()
    assert (parent.returncode, is_alive(rank)) == (1, False)
    assert errors.splitlines()[-1].startswith("xsp: No rank has made progress for")


def test_ranks_of_a_launcher_with_different_layouts_are_rejected_at_the_start(job, tmp_path):
    with ExitStack() as stack:
        places = [Launch(rank, 2, 0, 1, f"file://{tmp_path}/meet").environment() for rank in range(2)]
        ranks = [
            stack.enter_context(started([*XSP, "train", *job, f"parallel.sp={n}"], **at))
            for n, at in enumerate(places, 1)
        ]
        errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [2, 2]
    assert "- parallel.sp is 1 on rank 0, but 2 on rank 1" in errors[0]
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_settings_that_would_help(job):
    result = complete([*XSP, "train", *job, "model.init=random", f"model.overrides.intermediate_size={2**44}"])
    assert result.returncode == 1
    assert result.stderr.startswith("xsp: Rank 0 ran out of memory at loading. Try optim.offload=true, LoRA, more")


IN_THE_SECOND_SAVE = """
import os, runpy, signal
from xsp.run import checkpointing

write, saves = checkpointing.write_rank_file, []


def failing(*arguments):
    saves.append(0)
    if len(saves) == 2 and os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        os.kill(os.getpid(), getattr(signal, os.environ["FAULT"]))
    return write(*arguments)


checkpointing.write_rank_file = failing
runpy.run_module("xsp", run_name="__main__")
"""


@pytest.fixture
def faulty(job, tmp_path):
    (tmp_path / "faulty.py").write_text(IN_THE_SECOND_SAVE)
    return [tmp_path / "faulty.py", "train", *job, "output.save_every=1", "train.timeout=6"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [pytest.param("SIGSTOP", "has had no answer for", marks=pytest.mark.long), ("SIGKILL", "is unreachable")],
)
def test_the_loss_of_the_rank_that_serves_the_tcpstore_ends_the_others_with_a_message(faulty, fault, words):
    meeting = f"tcp://127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        places = [Launch(rank, 2, 0, 1, meeting).environment() for rank in range(2)]
        _, other = (stack.enter_context(started([sys.executable, *faulty], FAULT=fault, **at)) for at in places)
        _, errors = other.communicate()
    assert other.returncode == 1
    assert re.search(f"xsp: At saving step 2, .*{words}", errors.splitlines()[-1])
    assert "Traceback" not in errors


@pytest.mark.long
def test_torchrun_restarts_a_killed_job_from_its_checkpoint(faulty, tmp_path):
    result = succeed([*torchrun(2)[:-2], "--max-restarts=1", *faulty], FAULT="SIGKILL")
    assert "Resuming after step 1" in result.stdout
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3]
