"""The run folder (output.dir): its files, and the rules for resuming or replacing an earlier run in it.

xsp deletes only old checkpoints. Everything else that an earlier run wrote is moved to `previous/`.
"""

import itertools
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from xsp.checkpoint.directory import CheckpointDir
from xsp.checkpoint.manifest import MANIFEST, CorruptCheckpointError, Manifest
from xsp.config.schema import Config, paths_in
from xsp.errors import InputError, XspError, reporting
from xsp.io.atomic import sync, write_atomically
from xsp.io.cache import expanded
from xsp.run.metadata import FORMAT, MODEL_PATHS, RunMetadata, dotted
from xsp.run.metrics_file import line_of

RECORD, METRICS, FINAL = "run.json", "metrics.jsonl", "final"
PROFILE, CHECKPOINTS, TENSORBOARD, TRACKERS = "profile", "checkpoints", "tensorboard", "trackers"
REFERENCES = "reference"
_RESOLVED, _PREVIOUS, _NONFINITE = "resolved.yaml", "previous", "nonfinite"
# run.json is moved last, so that xsp still recognizes the run if the move is interrupted.
_PARTS = (FINAL, CHECKPOINTS, PROFILE, TENSORBOARD, TRACKERS, _NONFINITE, REFERENCES, METRICS, _RESOLVED, RECORD)

_ADVICE = "Choose another output.dir, or set train.resume=never to move the old run aside."
_OVERRIDE = "To resume from its checkpoint anyway, set train.allow_changes=true."


@dataclass(frozen=True)
class RunDir:
    """The run folder (`output.dir`) of a job, which is identified by its config and its data and model digests.

    The model's digest is None until its weights have been fetched.
    """

    config: Config
    data_digest: str
    model_digest: str | None = ""
    base_digest: str = ""
    chat_template: str = ""
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return Path(self.config.output.dir)

    @property
    def final(self) -> Path:
        return self.path / FINAL

    @property
    def checkpoints(self) -> CheckpointDir:
        return CheckpointDir(self.path / CHECKPOINTS)

    @property
    def output_message(self) -> str:
        """A message that says where the trained model or adapter is."""
        return f"The {'adapter' if self.config.lora.rank else 'model'} is in {self.final}"

    @property
    def resume_command(self) -> str:
        """What the user must run to resume from this folder's newest checkpoint, for a message."""
        return "the same command" if self.config.train.resume == "auto" else "train.resume=auto"

    def has_checkpoint(self, checkpoint: Path | None) -> bool:
        """Return whether `checkpoint` is one of this folder's, and not another run's."""
        return checkpoint is not None and checkpoint.parent.resolve() == self.checkpoints.path.resolve()

    def clear_staging(self) -> None:
        """Free the room that an interrupted save or export still takes."""
        self.checkpoints.clear()
        shutil.rmtree(self.path / f".{FINAL}.partial", ignore_errors=True)

    def check(self) -> RunMetadata | None:
        """Reject a folder that this job cannot use. Return the metadata if the job has finished. Change nothing."""
        train = self.config.train
        with self._reporting(InputError):
            if train.resume == "auto" and (existing := self._existing()):
                record, saved = self._stored_metadata(existing), bool(self.checkpoints.steps())
                advice = f"{_ADVICE} {_OVERRIDE}" if saved else _ADVICE
                same = self._compare(record, f"{self.path} contains", advice, allowed=saved and train.allow_changes)
                if same and FINAL in existing:
                    return record
            elif train.resume not in ("auto", "never"):
                self._compare(
                    _checkpoint_metadata(train.resume),
                    f"{train.resume} belongs to",
                    _OVERRIDE,
                    allowed=train.allow_changes,
                )
            self._reject_inputs_inside()
            if problem := unwritable(self.path):
                raise InputError(problem)
        return None

    def record(self, backend: str, versions: Mapping[str, str]) -> RunMetadata:
        """Return this job's metadata, as it is stored in run.json and in each checkpoint."""
        digests = self.model_digest or "", self.base_digest, self.chat_template
        return RunMetadata(
            backend, dict(versions), self.data_digest, dotted(self.config), *digests, history=self.history
        )

    def begin(self, backend: str, versions: Mapping[str, str], start: Path | None = None, step: int = 0) -> Path | None:
        """Write the run's initial files. Call this on one rank. On a resume, `start` is the checkpoint of `step`.

        Return the folder to which an earlier run, or its output after `step`, was moved, if there was any.
        """
        resolved = yaml.safe_dump(self.config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        with self._reporting(XspError):
            self.path.mkdir(parents=True, exist_ok=True)
            metrics = _lines_up_to(start.parent.parent / METRICS, step) if start else b""
            if self.has_checkpoint(start):
                later = [
                    f"{CHECKPOINTS}/{self.checkpoints.folder(n).name}" for n in self.checkpoints.steps() if n > step
                ]
                # A tracker cannot forget steps, so a job that goes back behind a checkpoint gets a new run there.
                outdated = (FINAL, TRACKERS, _NONFINITE) if later else (FINAL,)
                aside = self._move_aside([*later, *(name for name in self._existing() if name in outdated)])
                if aside and (self.path / METRICS).exists():
                    shutil.copyfile(self.path / METRICS, aside / METRICS)
            else:
                aside = self._move_aside(self._existing())
            record = json.dumps({"format": FORMAT, **asdict(self.record(backend, versions))}, indent=2) + "\n"
            for name, content in ((RECORD, record.encode()), (_RESOLVED, resolved.encode()), (METRICS, metrics)):
                write_atomically(self.path / name, content, durable=True)
        return aside

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl. If the disk fills up, no part of the line remains."""
        path = self.path / METRICS
        with self._reporting(XspError):
            size = path.stat().st_size if path.exists() else 0
            try:
                with path.open("ab") as file:
                    file.write(line_of(metrics))
            except OSError:
                with suppress(OSError):
                    os.truncate(path, size)
                raise

    def sync_metrics(self) -> None:
        """Flush metrics.jsonl to disk."""
        with self._reporting(XspError):
            sync(self.path / METRICS)

    def write_step_records(self, step: int, text: str) -> Path:
        """Write the list of the records of a step that was not finite, and return its path."""
        path = self.path / _NONFINITE / f"step-{step}.json"
        with self._reporting(XspError):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, text.encode(), durable=False)
        return path

    def make_trace_folder(self, step: int, rank: int) -> Path:
        folder = self.path / PROFILE / f"step-{step}" / f"rank-{rank}"
        with self._reporting(XspError):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _existing(self) -> list[str]:
        return [name for name in _PARTS if _exists(self.path / name)]

    def _stored_metadata(self, existing: list[str]) -> RunMetadata:
        if RECORD not in existing:
            raise InputError(
                f"{self.path} contains {' and '.join(existing)}, but no {RECORD} that identifies the run. {_ADVICE}"
            )
        return _current_metadata(self.path)

    def _compare(self, record: RunMetadata, subject: str, advice: str, *, allowed: bool) -> bool:
        """Return whether `record` is known to describe this job. Reject a different job, unless it is `allowed`."""
        differences = record.differences(self.config, self.data_digest, self.model_digest or "")
        differences += ["the text of model.chat_template differs"] * (record.chat_template != self.chat_template)
        # A different path may be the same model in a new location. Its digest decides, once the weights are fetched.
        undecided = self.model_digest is None and record.model_digest
        certain = [line for line in differences if not (undecided and line.startswith(MODEL_PATHS))]
        if certain and not allowed:
            raise InputError("\n".join([f"{subject} a different job:", *(f"- {line}" for line in certain), advice]))
        return not differences

    def _reject_inputs_inside(self) -> None:
        config = self.config
        inputs = [("model.path", config.model.path), ("lora.path", config.lora.path)]
        inputs += [("model.chat_template", config.model.chat_template)]
        inputs += [("objective.teacher", getattr(config.objective, "teacher", None))]
        inputs += [("data.eval_path", path) for path in paths_in(config.data.eval_path)]
        for key, path in [*inputs, *(("data.path", path) for path in config.data.paths)]:
            if path and any(
                Path(path).resolve().is_relative_to((self.path / name).resolve()) for name in self._existing()
            ):
                raise InputError(f"{key} is {path}, which this run would move aside. Choose another output.dir.")

    def _move_aside(self, names: list[str]) -> Path | None:
        if not names:
            return None
        candidates = (self.path / _PREVIOUS / str(number) for number in itertools.count(1))
        aside = next(path for path in candidates if not _exists(path))
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(aside / name)
        return aside

    def _reporting(self, kind: type[XspError]) -> AbstractContextManager[None]:
        return reporting(f"Cannot use output.dir {self.path}", kind)


def unwritable(path: Path) -> str | None:
    """Return the reason why `path` cannot be used as output.dir, or None if it is writable."""
    try:
        nearest = next(ancestor for ancestor in (path, *path.parents) if _exists(ancestor))
    except OSError as error:
        return f"Cannot use output.dir {path}: {error}"
    if not nearest.is_dir():
        return f"output.dir is {path}, but {nearest} is not a folder."
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"output.dir is {path}, but {nearest} is not writable."


def saved_batch(config: Config) -> int | None:
    """Return the global batch size of the run that this job would resume. `RunDir.check` reports any errors."""
    folder, resume = expanded(config.output.dir), config.train.resume
    with suppress(InputError, OSError):
        if resume == "auto" and CheckpointDir(folder / CHECKPOINTS).steps():
            return int(_current_metadata(folder).config["train.global_batch"])
        if resume not in ("auto", "never"):
            return int(_checkpoint_metadata(resume).config["train.global_batch"])
    return None


def stored_config(path: Path) -> Config:
    """Return the config of the run in `path`."""
    with reporting(f"Cannot read the run in {path}", InputError):
        if not (path / RECORD).is_file():
            advice = f" Did you mean {path.parent}?" if (path.parent / RECORD).is_file() else ""
            why = f"it has no {RECORD}" if path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run's output.dir: {why}.{advice}")
        return RunMetadata.read(path / RECORD).as_config(path / RECORD)


def _current_metadata(path: Path) -> RunMetadata:
    """Return the metadata of the run in `path`.

    An unfinished run uses its newest checkpoint's metadata, because run.json may describe a changed job that has
    not saved anything yet.
    """
    record, checkpoints = RunMetadata.read(path / RECORD, _ADVICE), CheckpointDir(path / CHECKPOINTS)
    for step in () if _exists(path / FINAL) else checkpoints.steps():
        with suppress(CorruptCheckpointError):
            return RunMetadata.of(Manifest.read(checkpoints.folder(step)).run)
    return record


def _checkpoint_metadata(resume: str) -> RunMetadata:
    folder = expanded(resume)
    if not (folder / MANIFEST).is_file():
        found = [parent for parent in (CheckpointDir(folder), CheckpointDir(folder / CHECKPOINTS)) if parent.steps()]
        guess = f" Did you mean {found[0].folder(found[0].steps()[0])}?" if found else ""
        raise InputError(f"train.resume is {resume}, but must be auto, never or a checkpoint's folder.{guess}")
    return RunMetadata.of(Manifest.read(folder).run)


def _lines_up_to(metrics: Path, step: int) -> bytes:
    """Return the file's lines unchanged, except those of steps after `step` and an unfinished last line."""
    kept = []
    with suppress(FileNotFoundError), metrics.open("rb") as file:
        for line in file:
            try:
                keep = json.loads(line)["step"] <= step
            except (ValueError, TypeError, KeyError):
                keep = line.endswith(b"\n")
            if keep:
                kept.append(line.removesuffix(b"\n") + b"\n")
    return b"".join(kept)


def _exists(path: Path) -> bool:
    """Return whether the path exists, even as a broken link. Raise OSError if it is invalid, for example too long."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
