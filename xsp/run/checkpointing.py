"""Saving distributed checkpoints, and finding the checkpoint to resume from. Both are collective operations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from xsp.checkpoint.directory import CheckpointDir
from xsp.checkpoint.manifest import CorruptCheckpointError, Manifest
from xsp.checkpoint.shards import CheckpointReader, ShardWrite, write_rank_file
from xsp.comm.control import run_and_sync_errors
from xsp.comm.mesh import Mesh
from xsp.errors import XspError, reporting
from xsp.hub.finite import NonFiniteError
from xsp.run.metadata import RunMetadata
from xsp.train.trainer import Trainer

TOO_LARGE_UPDATES = "If the updates were too large, use a lower optim.lr or a longer optim.warmup."


@dataclass(frozen=True)
class CheckpointManager:
    """Saves a run's checkpoints, keeps the latest `keep` of them, and finds the one to resume from."""

    checkpoints: CheckpointDir
    mesh: Mesh
    metadata: RunMetadata
    keep: int | None
    before_save: Callable[[], object] = str
    """Rank 0 calls this at the start of each save."""

    def find(self, resume: str, warn: Callable[[str], None]) -> CheckpointReader | None:
        """Open the checkpoint that `train.resume` selects, if any. The ranks divide the checksum work among them."""
        self.mesh.recorder.enter_scope("checking the checkpoint")
        if resume == "never":
            return None
        if resume != "auto":
            self._verify(Path(resume))
            return CheckpointReader(Path(resume))
        folder = self.checkpoints.latest_valid(self._verify, warn)
        return CheckpointReader(folder) if folder else None

    def _verify(self, folder: Path) -> None:
        own_files = slice(self.mesh.rank, None, self.mesh.dims.world)
        run_and_sync_errors(self.mesh, lambda: Manifest.read(folder).verify(folder, own_files), CorruptCheckpointError)

    def save(self, trainer: Trainer, step: int) -> Path:
        """Write a checkpoint of `step` atomically, and return its folder."""
        manifest = self.begin(trainer, step)
        checksums = self.on_all_ranks(partial(self.write, trainer.optimizer.checkpoint_shards(), step))
        self.on_all_ranks(partial(self.commit, self.with_files(manifest, checksums)))
        return self.checkpoints.folder(step)

    def begin(self, trainer: Trainer, step: int) -> Manifest:
        """Create the staging folder, and return the checkpoint's manifest without its files."""
        self.mesh.recorder.enter_scope(f"saving step {step}")
        # The waits below have no time limit, so first check that every rank has reached this save.
        self.mesh.gather_numbers([step])
        self.on_all_ranks(str if self.mesh.rank else partial(self._prepare, step))
        return Manifest(step, trainer.optimizer_steps, asdict(self.metadata), {}, trainer.skipped_steps)

    def on_all_ranks(self, work: Callable[[], str | None]) -> list[str]:
        """Run a part of a save on every rank. If it fails on one, remove the staging folder and raise on all."""
        try:
            return run_and_sync_errors(self.mesh, work, NonFiniteError)
        except XspError:
            if self.mesh.rank == 0:
                self.checkpoints.clear()
            raise

    @staticmethod
    def with_files(manifest: Manifest, checksums: Sequence[str]) -> Manifest:
        """Add the files of the ranks, given each rank's result of `write`."""
        return replace(manifest, files={_file_of(rank): own for rank, own in enumerate(checksums) if own})

    def rescue(self, trainer: Trainer, step: int) -> Path:
        """Save `step` for a run that is about to fail, unless it is saved already, and return its folder.

        No older checkpoint is deleted, because the run may have been diverging for some time.
        """

        def is_saved() -> str:
            with self._reporting_errors(step):
                return "yes" * (step in self.checkpoints.steps())

        if run_and_sync_errors(self.mesh, is_saved if self.mesh.rank == 0 else str)[0]:
            return self.checkpoints.folder(step)
        return replace(self, keep=None).save(trainer, step)

    def _prepare(self, step: int) -> None:
        self.before_save()
        with self._reporting_errors(step):
            self.checkpoints.clear()
            self.checkpoints.staging_dir.mkdir(parents=True)

    def write(self, shares: Sequence[ShardWrite], step: int) -> str:
        """Write this rank's file, and return its checksum. This makes no collective call."""
        file = self.checkpoints.staging_dir / _file_of(self.mesh.rank)
        try:
            with self._reporting_errors(step):
                return write_rank_file(file, shares) if shares else ""
        except NonFiniteError as error:
            raise NonFiniteError(
                f"Step {step} is not saved, because {error}. {TOO_LARGE_UPDATES} {self.resume_advice()}"
            ) from None

    def commit(self, manifest: Manifest) -> None:
        """On rank 0, turn the staging folder into the checkpoint. This makes no collective call."""
        if self.mesh.rank == 0:
            with self._reporting_errors(manifest.step):
                self.checkpoints.commit(manifest, self.keep)

    def _reporting_errors(self, step: int) -> AbstractContextManager[None]:
        return reporting(
            f"Rank {self.mesh.rank} cannot save step {step} in {self.checkpoints.path}", advice=self.resume_advice
        )

    def resume_advice(self) -> str:
        """Return a sentence that names the newest checkpoint."""
        try:
            steps = self.checkpoints.steps()
        except OSError:
            return ""
        if steps:
            return f"The checkpoint of step {steps[0]} is complete, and train.resume=auto resumes from it."
        return "There is no earlier checkpoint."


def _file_of(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"
