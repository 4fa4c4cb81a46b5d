"""`output.async_save`: writing a checkpoint from a copy in host memory, while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xsp.checkpoint.manifest import Manifest
from xsp.checkpoint.shards import ShardWrite
from xsp.io import progress
from xsp.run.checkpointing import CheckpointManager
from xsp.train.trainer import Trainer


@dataclass(frozen=True)
class _Save:
    """A save in flight. `work` writes this rank's file, or commits the checkpoint once the manifest has the files."""

    manifest: Manifest
    work: "Future[str | None]"


class AsyncSaver:
    """Saves one checkpoint at a time. All ranks must call its methods together.

    The background thread only writes files. The ranks agree on the outcome in `poll`, on the main thread.
    """

    def __init__(self, manager: CheckpointManager) -> None:
        self._manager, self._mesh = manager, manager.mesh
        self._buffers: dict[int, NDArray[np.float32]] = {}
        """The copies in host memory. They are reused, because new pages take longer to fill than the copy does."""
        self._save: _Save | None = None

    def start(self, trainer: Trainer, step: int) -> None:
        """Copy this rank's state to host memory, and start writing it. No other save may be in flight."""
        assert self._save is None
        manifest = self._manager.begin(trainer, step)
        writes = [self._copied(*each) for each in enumerate(trainer.optimizer.checkpoint_shards())]
        self._save = _Save(manifest, _in_background(partial(self._manager.write, writes, step)))

    def poll(self, *, wait: bool) -> tuple[int, Path] | None:
        """Advance the save in flight, and return its step and folder if that completes it. Raise if it has failed."""
        manager = self._manager
        while save := self._save:
            step = save.manifest.step
            self._mesh.recorder.enter_scope(f"saving step {step}")
            if not self._mesh.gather_numbers([wait or save.work.done()]).all():
                return None
            self._save, results = None, manager.on_all_ranks(save.work.result)
            if save.manifest.files:
                return step, manager.checkpoints.folder(step)
            manifest = manager.with_files(save.manifest, results)
            self._save = replace(save, manifest=manifest, work=_in_background(partial(manager.commit, manifest)))
        return None

    def _copied(self, number: int, write: ShardWrite) -> ShardWrite:
        if number not in self._buffers:
            self._buffers[number] = np.empty(len(write.run), np.float32)
        np.concatenate(write.values(), axis=None, out=(buffer := self._buffers[number]))
        progress.mark()
        return write._replace(values=lambda: [buffer])


def _in_background(work: Callable[[], str | None]) -> "Future[str | None]":
    """Run `work` in a daemon thread. An executor's thread would keep a failed rank from exiting."""
    future: Future[str | None] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="xsp-save", daemon=True).start()
    return future
