"""The callbacks of `xsp.fit`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xsp.errors import InputError

Notify = Callable[[str, tuple[Any, ...]], bool]
"""Calls the callbacks' method of the given name with some arguments, and returns whether the run should stop."""


class Callback:
    """The base class of callbacks. A method that returns True stops the run, which first saves a checkpoint."""

    def on_step(self, metrics: Mapping[str, Any]) -> bool | None:
        """Called after each step, with its line of metrics.jsonl."""
        return None

    def on_evaluate(self, metrics: Mapping[str, Any]) -> bool | None:
        """Called after `on_step` if the step was followed by an evaluation. The line then has the `eval_` metrics."""
        return None

    def on_save(self, step: int, folder: Path) -> bool | None:
        """Called when the checkpoint of `step` is complete."""
        return None


class CallbackList:
    """A `Notify` for a user's callbacks. An exception stops the run too, and is kept until the checkpoint is saved."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        if not isinstance(callbacks, Sequence) or not all(isinstance(each, Callback) for each in callbacks):
            raise InputError(f"callbacks is {callbacks!r}, but must be a list of instances of xsp.Callback.")
        self._callbacks = callbacks
        self.error: BaseException | None = None

    def __call__(self, method: str, arguments: tuple[Any, ...]) -> bool:
        try:
            answers = [] if self.error else [getattr(callback, method)(*arguments) for callback in self._callbacks]
            return bool(self.error) or any(answers)
        except (Exception, SystemExit) as error:
            self.error = error
            return True
