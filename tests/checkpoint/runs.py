"""Runs `xsp train` on the test pool's ranks, several commands at a time. Every rank imports this module."""

import contextlib
import errno
import io
import logging
import os
import signal
from typing import NamedTuple
from unittest import mock

from safetensors.numpy import load_file

from tests.commands.jobs import read_metrics, write_records
from tests.support.jobs import documents
from tests.support.layouts import reconnected
from xsp.checkpoint.shards import write_rank_file
from xsp.comm.mesh import Mesh
from xsp.commands.failure import Failure
from xsp.commands.train import train
from xsp.errors import XspError
from xsp.hub import export
from xsp.run.job import Job
from xsp.train.optim.lr_scheduler import LRScheduler
from xsp.train.trainer import Trainer

WRITE = "xsp.run.checkpointing.write_rank_file"


class Ending(NamedTuple):
    status: int
    text: str
    """The printed output, followed by the error message if there is one."""


class Command(NamedTuple):
    arguments: list
    fault: object = contextlib.nullcontext
    """Returns the context manager in which the faulty rank runs."""
    rank: int | None = -1
    """The faulty rank, or None for all."""


def job_of(model, folder, *settings):
    """Return a job of five steps. An epoch has three steps, and its last step has a smaller batch."""
    write_records(folder / "data.jsonl", documents(9, 5, 12, 7, 10))
    return [
        *(f"model.path={model}", f"data.path={folder / 'data.jsonl'}", "data.packing=none", "train.dtype=float32"),
        *("train.global_batch=2", "train.steps=5", "optim.lr=1e-3", "optim.weight_decay=0.1", *settings),
    ]


def run_all(mesh, commands):
    made = {}

    def join(job):
        return reconnected(mesh, job.dims, made)

    with mock.patch.object(Job, "join", join), mock.patch.object(Mesh, "close"):
        endings = []
        for command in commands:
            arguments, fault, rank = command if isinstance(command, Command) else Command(command)
            with fault() if rank is None or mesh.rank == rank % mesh.dims.world else contextlib.nullcontext():
                endings.append(ending_of(arguments))
            mesh.barrier()
    return endings


def ending_of(arguments):
    printed, logger = io.StringIO(), logging.getLogger("xsp")
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), contextlib.ExitStack() as after:
        after.callback(logger.setLevel, logger.level)
        try:
            train(arguments)
        except XspError as error:
            return Ending(Failure.of(error).status, f"{printed.getvalue()}{error}")
    return Ending(0, printed.getvalue())


@contextlib.contextmanager
def both(first, second):
    with first, second:
        yield


def sigterm_in(step):
    take = Trainer.step

    def signalled(trainer, *arguments):
        if trainer.optimizer_steps == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(trainer, *arguments)

    return mock.patch.object(Trainer, "step", signalled)


def disk_full_after(saves):
    room = iter(range(saves))

    def write(path, shares):
        checksum = write_rank_file(path, shares)
        if next(room, None) is None:
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return checksum

    return mock.patch(WRITE, write)


def full_disk_in_export(failures=1):
    """Make the first exports fail in the middle, at the first tensor of the MLP."""
    bytes_of, full = export._bytes_of, iter(range(failures))

    def failing(item, name, slot):
        if ".mlp." in name and next(full, None) is not None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return bytes_of(item, name, slot)

    return mock.patch.object(export, "_bytes_of", failing)


@contextlib.contextmanager
def full_disk_for(exports):
    """Make the first exports fail, and every save."""
    with full_disk_in_export(exports), disk_full_after(0), mock.patch("xsp.run.final._RETRY_SECONDS", 0.01):
        yield


def exploding_in(step):
    """Give one step a learning rate that is infinite in float32."""
    return mock.patch.object(LRScheduler, "lr", lambda _, number: 1e39 if number == step else 1e-3)


def blind_to_the_folder():
    return mock.patch.multiple("xsp.run.lock", _read_token=lambda _: "", _MAX_LAG=0.0)


def curve(run):
    return [[line[key] for key in ("step", "loss", "grad_norm", "lr", "tokens")] for line in read_metrics(run)]


def tensors(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def checkpoints(run):
    """List the checkpoint folders, including a staging folder."""
    return sorted(path.name for path in (run / "checkpoints").iterdir())
