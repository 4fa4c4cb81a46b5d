"""`xsp train`: prepare the job, then run it as one rank of an external launcher, or on ranks that xsp starts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from xsp.api.discovery.select import check_backend
from xsp.commands import failure
from xsp.commands.launcher import rank
from xsp.commands.launcher.local import run_ranks
from xsp.config.load import load_with_notes
from xsp.launch import Launch
from xsp.run.callbacks import Notify
from xsp.run.job import Job, dims_of, ranks_to_run
from xsp.run.metrics import Report
from xsp.run.run_dir import RunDir, saved_batch
from xsp.run.runner import run
from xsp.run.trackers.session import require_clients


def train(arguments: Sequence[str], notify: Notify | None = None) -> RunDir:
    """Run `xsp train` with the arguments `[CONFIG] [key=value ...]`, and return its run folder."""
    launch = Launch.from_environment()
    config, notes = load_with_notes(arguments)
    report = Report(silent=bool(launch and launch.rank))
    dims = dims_of(config.parallel, ranks_to_run(config.parallel, launch))
    check_backend(dims.world)
    require_clients(config.output)
    if config.train.global_batch == "auto" and (batch := saved_batch(config)):
        config = config.model_copy(update={"train": config.train.model_copy(update={"global_batch": batch})})
    job = Job.prepare(config, dims)
    for warning in job.warnings:
        report.warn(warning)
    # Check the folder before downloading the weights, which a finished or rejected job does not need.
    folder = RunDir(job.config, job.dataset.digest, None, chat_template=job.source.chat_template_text)
    if not (finished := folder.check()):
        job = job.fetched()
        finished = replace(folder, model_digest=job.model_digest).check()
    if finished:
        report.say(
            f"This job has already finished, on {finished.backend}. {folder.output_message}\n"
            "To run it again, choose another output.dir or set train.resume=never."
        )
        return folder
    for note in notes:
        report.say(note)
    if launch:
        run(job, failure.abort, notify)
    else:
        _run_locally(job, notify)
    return folder


def _run_locally(job: Job, notify: Notify | None) -> None:
    """Start the ranks. Rank 0 sends each call of `notify` to this process, and waits for the answer."""
    ours, theirs = Pipe()

    def answer(seconds: float) -> None:
        if ours.poll(seconds) and notify:
            ours.send(notify(*ours.recv()))

    def prepare(folder: Path) -> Callable[[], None]:
        job.save(folder)
        return partial(_run_saved, folder, theirs.fileno() if notify else None)

    with ours, theirs:
        run_ranks(
            job.dims.world, prepare, saves=True, timeout=job.config.train.timeout, pause=answer, files=[theirs.fileno()]
        )


def _run_saved(folder: Path, pipe: int | None) -> None:
    parent = None if pipe is None else Connection(pipe)
    run(Job.open(folder), rank.abort, partial(_ask, parent) if parent else None)


def _ask(parent: Connection, method: str, arguments: tuple[object, ...]) -> bool:
    parent.send((method, arguments))
    return bool(parent.recv())
