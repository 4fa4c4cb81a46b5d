"""Repeatedly kill a random rank at a random moment, then compare the finished run with an uninterrupted one.

    python -m tests.checkpoint.kills ROUNDS [SEED] [key=value ...]

XSP_BACKEND selects the backend, and defaults to torch-cpu. This process acts as the launcher. It forks the ranks, so
that torch is imported only once. MindSpore's threads do not survive a fork, so each rank loads it for itself.
"""

import contextlib
import io
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.checkpoint.runs import curve
from tests.commands.jobs import write_job
from xsp.api.discovery.select import load_backend
from xsp.checkpoint.directory import CheckpointDir
from xsp.checkpoint.manifest import Manifest
from xsp.commands.failure import exit_on_failure
from xsp.commands.train import train
from xsp.launch import Launch

WORLD = 2
MAX_SECONDS = 300


def main(rounds, seed, settings):
    backend = os.environ.get("XSP_BACKEND") or "torch-cpu"
    os.environ.update(XSP_BACKEND=backend, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    if backend == "torch-cpu":
        load_backend(Launch()).device.make_deterministic()
    else:
        import torch.distributed  # noqa: F401  On a CPU, MindSpore's ranks communicate through gloo.
    print(f"Seed {seed}, on {backend}", flush=True)
    rng, kills = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory(prefix="xsp-kills-") as name:
        folder, steps = Path(name), 2 * rounds + 4
        job = [*write_job(folder), "parallel.sp=2", "train.global_batch=2", "train.deterministic=true"]
        job += [f"train.steps={steps}", "output.save_every=1", *settings]
        with started(job, folder / "unbroken") as ranks:
            start_up = wait_for_step(ranks, folder / "unbroken", 1)
            step_seconds = wait_for_step(ranks, folder / "unbroken", steps) / (steps - 1)
        while kills.total() < rounds:  # On a busy machine, a run may finish before all kills are done.
            run = Path(tempfile.mkdtemp(dir=folder))
            while kills.total() < rounds and not (run / "final").exists():
                kills[kill_once(job, run, rng, start_up, step_seconds)] += 1
                del kills[None]
                print(dict(kills), "checkpoints:", valid_steps(run), flush=True)
            with started(job, run):
                pass
            assert outcome(run) == outcome(folder / "unbroken")
    print(f"After {rounds} kills, the losses, weights and optimizer state match the uninterrupted run: {dict(kills)}")


def kill_once(job, run, rng, start_up, step_seconds):
    """Kill one rank. Return the phase that it was in, or None if the run had already ended."""
    directory, early = CheckpointDir(run / "checkpoints"), rng.random() < 0.2
    following = max([len(lines_of(run)), *directory.steps()]) + 1
    with started(job, run, must_finish=False) as ranks:
        if not early:
            wait_for_step(ranks, run, following)
        time.sleep(rng.uniform(0, start_up if early else 1.5 * step_seconds))
        assert not any(rank.exitcode for rank in ranks), "A rank failed by itself."
        victim = rng.choice(ranks)
        victim.kill()
        in_a_save = any(directory.path.glob(".*"))
        victim.join()
        time.sleep(rng.uniform(0, step_seconds))  # The other rank continues until its launcher notices.
        return ("at start-up" if early else "in a save" if in_a_save else "in a step") if victim.exitcode else None


@contextlib.contextmanager
def started(job, run, must_finish=True):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as meeting:
        places = [Launch(rank, WORLD, rank, WORLD, f"file://{meeting}/meet") for rank in range(WORLD)]
        ranks = [context.Process(target=run_rank, args=([*job, f"output.dir={run}"], place)) for place in places]
        for rank in ranks:
            rank.start()
        try:
            yield ranks
            for rank in ranks if must_finish else ():
                rank.join(MAX_SECONDS)
                assert rank.exitcode == 0
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def run_rank(arguments, place):
    os.environ.update(place.environment())
    with contextlib.redirect_stdout(io.StringIO()), exit_on_failure():
        train(arguments)


def wait_for_step(ranks, run, step):
    """Wait until the run has logged `step`, and return the elapsed seconds."""
    start = time.monotonic()
    while len(lines_of(run)) < step and all(rank.is_alive() for rank in ranks):
        assert time.monotonic() - start < MAX_SECONDS, f"Step {step} never came."
        time.sleep(0.005)
    return time.monotonic() - start


def lines_of(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().splitlines() if path.exists() else []


def valid_steps(run):
    """Verify all checkpoints and return their steps. A kill must never leave a corrupt one, even if resume skips it."""
    directory = CheckpointDir(run / "checkpoints")
    for folder in map(directory.folder, directory.steps()):
        Manifest.read(folder).verify(folder)
    return directory.steps()


def outcome(run):
    metrics = curve(run)
    newest = Manifest.read(CheckpointDir(run / "checkpoints").folder(len(metrics)))
    return metrics, newest.updates, newest.files, (run / "final" / "model.safetensors").read_bytes()


if __name__ == "__main__":
    count, *seeds = (int(argument) for argument in sys.argv[1:] if "=" not in argument)
    main(count, seeds[0] if seeds else random.randrange(2**32), [each for each in sys.argv[1:] if "=" in each])
