"""A run's metadata, as stored in run.json and in each checkpoint, and the comparison of two jobs on resume."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from xsp.config.schema import Config
from xsp.data.prepare import READING
from xsp.errors import InputError

FORMAT = 1

# These keys may change on resume: they affect where or how fast a job runs, or whether it goes on, but not what it
# learns. The last four are covered by the data's digest and the template's text.
_MAY_CHANGE = (
    "parallel.",
    "output.",
    "profile.",
    "train.micro_batch",
    "train.recompute",
    "train.offload",
    "train.mlp_tile",
    "optim.offload",
    "train.deterministic",
    "train.resume",
    "train.allow_changes",
    "train.timeout",
    "train.eval_every",
    "train.skip_nonfinite",
    "data.eval_path",
    "data.path",
    "data.overlong",
    "data.columns",
    "model.chat_template",
)
MODEL_PATHS = ("model.path", "lora.path", "objective.teacher")
_CORRECTED_READING = (
    ". If the files are unchanged, the cause is that this version of xsp corrects how some records, masks and chat "
    "templates are read. `xsp data` shows the corrected data, and train.allow_changes=true resumes on it"
)


@dataclass(frozen=True)
class RunMetadata:
    """The software, settings and input hashes that identify a run."""

    backend: str
    versions: dict[str, str]
    data_digest: str
    config: dict[str, Any]
    """Every setting, by its dotted key."""
    model_digest: str = ""
    """Empty if the hash is unknown. The model is then identified by its path."""
    base_digest: str = ""
    """With `lora.path` or a teacher, the hash of the base model alone.

    `model_digest` also covers that adapter or teacher, which may no longer exist when the run is exported.
    """
    chat_template: str = ""
    """The text of `model.chat_template`, so that an export does not need the file."""
    data_reading: int = READING
    """The version of the rules by which the data was turned into tokens. It is 0 if the stored fields lack it."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The backend, layout, dtype and versions that ran the steps from each `first_step` up to the next entry's."""

    @property
    def layout(self) -> str:
        """The parallel degrees and the ZeRO stage, such as "dp=2 sp=4 tp=1 pp=1 ep=1 zero=1"."""
        return " ".join(f"{key}={self.config[f'parallel.{key}']}" for key in ("dp", "sp", "tp", "pp", "ep", "zero"))

    def history_after(self, earlier: list[dict[str, Any]], step: int) -> list[dict[str, Any]]:
        """Return the `earlier` history, extended to say that this job runs the steps after `step`."""
        dtype = self.config["train.dtype"]
        entry = {"backend": self.backend, "layout": self.layout, "dtype": dtype, "versions": self.versions}
        return (
            earlier if earlier and earlier[-1] | entry == earlier[-1] else [*earlier, {"first_step": step + 1, **entry}]
        )

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "RunMetadata":
        """Build the metadata from stored fields. A config key that the older version lacked gets its default."""
        config = _defaults() | fields["config"]
        optional = {name: fields.get(name, "") for name in ("model_digest", "base_digest", "chat_template")}
        optional["data_reading"] = fields.get("data_reading", 0)
        metadata = cls(fields["backend"], fields["versions"], fields["data_digest"], config, **optional)
        # An older version stored only its own backend and layout, which then stand for all steps so far.
        return replace(metadata, history=fields.get("history") or metadata.history_after([], 0))

    @classmethod
    def read(cls, file: Path, advice: str = "") -> "RunMetadata":
        """Read a run.json file. `advice` is appended to the error if the file is invalid."""
        try:
            fields = json.loads(file.read_bytes())
            if (version := fields["format"]) == FORMAT:
                return cls.of(fields)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError(f"{file} is damaged, or was not written by xsp. {advice}".rstrip()) from None
        raise InputError(
            f"{file} has format {version!r}, and this version of xsp reads format {FORMAT}. {advice}".rstrip()
        )

    def differences(self, config: Config, data_digest: str, model_digest: str) -> list[str]:
        """List the differences from another job that would change what the model learns."""
        by_content = bool(self.model_digest and model_digest)
        teachers = "or the teacher's " * bool(self.config.get("objective.teacher"))
        found = [
            f"{key} was {json.dumps(old, ensure_ascii=False)}, and is now {json.dumps(new, ensure_ascii=False)}"
            for key, new in dotted(config).items()
            # `auto` matches any value that it was resolved to.
            if (old := self.config.get(key)) != new and new != "auto" and not key.startswith(_MAY_CHANGE)
            if not (key.startswith("objective.") and key not in self.config)
            if not (by_content and key in MODEL_PATHS and self.model_digest == model_digest)
        ]
        found += [f"the model's {teachers}config or initial weights differ"] * (
            by_content and self.model_digest != model_digest
        )
        corrected = _CORRECTED_READING * (self.data_reading != READING)
        return found + [f"the packed data differs{corrected}"] * (self.data_digest != data_digest)

    def as_config(self, origin: Path) -> Config:
        """Rebuild the run's config. `origin` is the file or folder to name in an error."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in self.config.items():
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
        try:
            return Config.model_validate(sections)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"][:2]))
            raise InputError(
                f"{origin} is damaged, or was written by a newer version of xsp: its {key} is invalid."
            ) from None


def dotted(config: Config) -> dict[str, Any]:
    """Return all settings of `config` as JSON values, by dotted key."""
    sections = config.model_dump(mode="json")
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _defaults() -> dict[str, Any]:
    paths = {"model": {"path": "-"}, "data": {"path": "-"}}
    return {key: value for key, value in dotted(Config.model_validate(paths)).items() if value != "-"}
