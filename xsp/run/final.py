"""Writing final/ at the end of a run, without losing the trained state if that fails. All ranks take part."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from xsp.comm.control import run_and_sync_errors
from xsp.errors import CommError, XspError
from xsp.hub.finite import NonFiniteError
from xsp.run.checkpointing import TOO_LARGE_UPDATES, CheckpointManager
from xsp.run.export import BaseModel, write_result
from xsp.run.run_dir import RunDir
from xsp.train.trainer import Trainer

_RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class FinalExport:
    """Exports the trained weights. If it cannot, it saves a checkpoint, and if that fails too, it tries both again."""

    trainer: Trainer
    origin: BaseModel
    folder: RunDir
    checkpoint_manager: CheckpointManager
    warn: Callable[[str], None]

    def run(self, step: int, stopping: Callable[[], bool]) -> None:
        """Export the state after `step`. The retries end after `train.timeout`, or when any rank is `stopping()`."""
        mesh, timeout = self.trainer.mesh, self.folder.config.train.timeout
        pause, deadline = min(_RETRY_SECONDS, timeout / 10), None
        while failure := self._attempt(step):
            if deadline is None:
                deadline = time.monotonic() + timeout
                self.warn(
                    f"{failure} The trained state is only in memory, so the run tries again every {pause:g} s, for up "
                    f"to {timeout:g} s. Free some space in {self.folder.path}, or repair it."
                )
            mesh.recorder.enter_scope("waiting to try the export again")
            if mesh.gather_numbers([stopping() or time.monotonic() > deadline]).any():
                raise XspError(f"{failure} The run has given up, and the steps since its last checkpoint are lost.")
            time.sleep(pause)

    def _attempt(self, step: int) -> str | None:
        """Export, and return None. Raise if a checkpoint was saved instead, and return the errors if neither worked."""
        try:
            export_together(self.trainer, self.origin, self.folder.final)
        except CommError:
            raise
        except XspError as error:
            failure = error
        else:
            return None
        try:
            saved = self.checkpoint_manager.rescue(self.trainer, step)
        except CommError:
            raise
        except NonFiniteError:
            raise NonFiniteError(f"{failure} {TOO_LARGE_UPDATES} {self.checkpoint_manager.resume_advice()}") from None
        except XspError as error:
            return f"{failure} {error}"
        raise XspError(
            f"{failure} The trained state is saved in {saved}. Once the cause is removed, {self.folder.resume_command} "
            f"exports it with no more training. `xsp export {self.folder.path} OUT_DIR` writes it to another folder."
        )


def export_together(trainer: Trainer, origin: BaseModel, folder: Path) -> None:
    """Write the model or the adapter on rank 0, and raise its error on all ranks."""
    mesh, failure = trainer.mesh, None
    mesh.recorder.enter_scope("the export")
    tensors = trainer.export()
    try:
        if mesh.rank == 0:
            write_result(folder, origin, tensors, trainer.optimizer.dtype)
    except CommError:
        raise
    except XspError as error:
        failure = str(error)
    for _ in tensors:  # Every rank takes part in gathering each tensor, even after rank 0 has failed.
        pass

    def outcome() -> None:
        if failure:
            raise XspError(failure)

    run_and_sync_errors(mesh, outcome)
