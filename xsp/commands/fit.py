"""`xsp.fit`: `xsp train` as a function, with callbacks."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xsp.commands.failure import INVALID_INPUT, Failure
from xsp.commands.train import train
from xsp.config.load import ConfigLike, as_arguments
from xsp.errors import InputError, StopError, XspError
from xsp.run.callbacks import Callback, CallbackList
from xsp.run.metrics_file import logged_lines
from xsp.run.run_dir import METRICS


@dataclass(frozen=True)
class FitResult:
    """What a call of `fit` left in its run folder."""

    output_dir: Path
    final: Path | None
    """The folder of the trained model or adapter, or None if a callback stopped the run."""
    checkpoint: Path | None
    """The newest checkpoint, if there is one."""
    history: list[dict[str, Any]]
    """The lines of metrics.jsonl, including those from before a resume."""


def fit(config: ConfigLike, *overrides: str, callbacks: Sequence[Callback] = ()) -> FitResult:
    """Train as `xsp train` does. `config` is a file or a mapping of settings, and `overrides` are `key=value`.

    The callbacks run in this process. Under torchrun, msrun or srun, every rank calls `fit`, and rank 0 runs them.
    """
    notify = CallbackList(callbacks)
    try:
        folder = train([*as_arguments(config), *overrides], notify if callbacks else None)
    except Failure as failure:
        kinds = {INVALID_INPUT: InputError, 128 + signal.SIGINT: KeyboardInterrupt, 128 + signal.SIGTERM: StopError}
        raise kinds.get(failure.status, XspError)(failure.message) from notify.error
    if notify.error:
        raise notify.error
    newest = next(map(folder.checkpoints.folder, folder.checkpoints.steps()), None)
    history = list(logged_lines((folder.path / METRICS).read_bytes().splitlines()))
    return FitResult(folder.path, folder.final if folder.final.exists() else None, newest, history)
