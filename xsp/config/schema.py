"""The config schema: every setting of a job, with its default and its valid values.

Error messages use a field's description to complete the sentence "... must be".
"""

import math
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from xsp.nn.lora.factors import ALL_LINEAR

DTYPE_NAMES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32"}


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _names_as_list(value: object) -> object:
    """Split `q_proj,v_proj` into module names. As a regular expression, such a value could never match."""
    if isinstance(value, str) and re.fullmatch(r"\w+|[\w.]+( *, *[\w.]+)+", value):
        return re.findall(r"[\w.]+", value)
    return ALL_LINEAR if value == [ALL_LINEAR] else value


def _in_tokens(value: object) -> object:
    """Parse a token count such as 32k as 32,768. Other counts allow no suffix, since 10k steps would mean 10,000."""
    if isinstance(value, str) and (short := re.fullmatch(r"([0-9]{1,9})([kKM])", value)):
        return int(short[1]) << (20 if short[2] == "M" else 10)
    return value


def _dtype_in_full(value: object) -> object:
    return DTYPE_NAMES.get(value.lower().removeprefix("torch."), value) if isinstance(value, str) else value


def _names_in_order(value: object) -> object:
    """Accept one name, or names with commas between them, in place of a list."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value or ()


def _path_or_blend(value: object, path: ValidatorFunctionWrapHandler) -> object:
    if not isinstance(value, list | tuple):
        return path(value)
    is_blend = bool(value) and _is_number(value[0])
    paths = value[1::2] if is_blend else value
    if not value or (is_blend and len(value) % 2) or not all(isinstance(item, str | os.PathLike) for item in paths):
        raise ValueError(
            "a path, a list of paths, or a blend [weight, path, weight, path, ...] in which numeric paths are quoted"
        )
    if len(paths) == 1 and (not is_blend or _weight(value[0])):
        return path(paths[0])
    return tuple(_weight(item) if is_blend and not place % 2 else path(item) for place, item in enumerate(value))


def _is_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True


def _weight(value: object) -> float:
    weight = float(str(value)) if _is_number(value) else math.nan
    if not 0 < weight < math.inf:
        raise ValueError(f"a blend whose weights are numbers above 0, which {value!r} is not")
    return weight


IN_TOKENS, ONE_OR_MORE = BeforeValidator(_in_tokens), BeforeValidator(_as_list)

Location = Annotated[str, Field(strict=True, pattern=r"^[^\x00]+$"), BeforeValidator(_path_as_text)]
Flag = Annotated[bool, Field(strict=True, description="true or false")]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31, description="a positive integer below 2^31")]
CountOrAuto = Annotated[Count | Literal["auto"], Field(description="auto, or a positive integer below 2^31")]
CountOrNull = Annotated[Count | None, Field(description="null, or a positive integer below 2^31")]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
NonNegative = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False, description="a non-negative number")]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False, description="a number above 0")]
Fraction = Annotated[float, Field(strict=True, ge=0, lt=1)]
Dtype = Annotated[Literal["auto", "float32", "bfloat16"], BeforeValidator(_dtype_in_full)]
_Name = Annotated[str, Field(strict=True, min_length=1)]
Targets = Annotated[_Name | Annotated[tuple[_Name, ...], Field(min_length=1)], BeforeValidator(_names_as_list)]
Names = Annotated[tuple[_Name, ...], BeforeValidator(_names_in_order)]
if TYPE_CHECKING:
    PathOrBlend = str | tuple[float | str, ...]
else:
    # pydantic sees a string that a validator may widen to a blend, so a command-line path is never parsed as YAML.
    PathOrBlend = Annotated[Location, WrapValidator(_path_or_blend), PlainSerializer(lambda value: value)]


class Section(BaseModel):
    """The base class of the config's sections, which are immutable and reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ModelConfig(Section):
    """The `model` section: which model to train, and how to initialize it."""

    path: Location = Field(description="a folder, a config.json or a hub id")
    init: Literal["pretrained", "random"] = "pretrained"
    overrides: dict[str, Any] = Field(default_factory=dict, description="a mapping, such as {num_hidden_layers: 4}")
    chat_template: Location | None = Field(default=None, description="null, or the path of a Jinja file")
    add_tokens: Names = Field(default=(), description="a list of new special tokens, such as ['<plan>', '</plan>']")
    freeze: Names = Field(default=(), description="a list of patterns of parameter names, such as [embed_tokens]")


class DataConfig(Section):
    """The `data` section: the datasets, and how documents are packed into sequences."""

    path: PathOrBlend = Field(description="a file, folder, pattern or Megatron prefix, a list of those, or a blend")
    eval_path: PathOrBlend | None = Field(
        default=None, description="null, or validation data in any form that data.path accepts"
    )
    eval_fraction: Fraction = Field(default=0.0, description="a number that is at least 0 and below 1")
    columns: dict[str, _Name | None] = Field(
        default_factory=dict, description="a mapping from your field names to xsp's, such as {question: prompt}"
    )
    train_on: Literal["answers", "last", "all"] = "answers"
    split_turns: Flag = False
    seq_len: Annotated[Count, IN_TOKENS] = 4096
    packing: Literal["whole", "none", "stream"] = "whole"
    overlong: Literal["auto", "error", "truncate", "drop", "split"] = "auto"
    isolate_documents: Flag = True
    predict_next_document: Flag = False
    shuffle: Flag = True

    @field_validator("eval_fraction")
    @classmethod
    def _one_validation_set(cls, fraction: float, info: ValidationInfo) -> float:
        if fraction and info.data.get("eval_path"):
            raise ValueError("0 while data.eval_path is set, because a job has one validation set")
        return fraction

    @field_validator("split_turns")
    @classmethod
    def _no_repeated_targets(cls, split: bool, info: ValidationInfo) -> bool:
        if split and info.data.get("train_on") == "all":
            raise ValueError("false while data.train_on is all, which would train the first turns many times")
        return split

    @property
    def paths(self) -> list[str]:
        """The paths in `path`, without the weights."""
        return paths_in(self.path)

    @property
    def weights(self) -> list[float]:
        """The weight of each path if `path` is a blend, and otherwise an empty list."""
        return [item for item in self.path if isinstance(item, float)]

    @property
    def name(self) -> str:
        """The paths, for a message."""
        return ", ".join(self.paths)


def paths_in(value: PathOrBlend | None) -> list[str]:
    """Return the paths in a value of `data.path` or `data.eval_path`."""
    return [value] if isinstance(value, str) else [item for item in value or () if isinstance(item, str)]


class ObjectiveConfig(Section):
    """The `objective` section: the loss. Its other keys belong to the objective that `name` selects."""

    model_config = ConfigDict(frozen=True, extra="allow")

    name: _Name = Field(default="sft", description="sft, dpo, reward, distill, policy or the name of a plugin")


class ParallelConfig(Section):
    """The `parallel` section: the dp, sp (context), tp, pp and ep degrees, and the ZeRO stage."""

    world: CountOrNull = None
    dp: CountOrAuto = "auto"
    sp: Count = 1
    tp: Count = 1
    pp: Count = 1
    ep: Count = 1
    order: tuple[Literal["pp", "dp", "sp", "tp"], ...] = Field(
        default=("pp", "dp", "sp", "tp"), description="a list of pp, dp, sp and tp in any order, outermost first"
    )
    pp_layers: tuple[NonNegativeInt, ...] | Literal["auto", "even"] = Field(
        default="auto", description="auto, even, or a list of the number of layers per stage, such as [3, 4, 4, 2]"
    )
    pp_chunks: Count = 1
    pp_schedule: Literal["1f1b", "interleaved", "zero-bubble"] = "1f1b"
    attention: Literal["auto", "ulysses", "ring"] = "auto"
    ring: CountOrAuto = "auto"
    tp_sequence_parallel: Flag = True
    zero: int = Field(default=1, strict=True, ge=0, le=3, description="0, 1, 2 or 3")
    zero_group: CountOrAuto = "auto"
    balance: Literal["auto", "none"] = "auto"

    def ranks(self, given: int | None) -> int | None:
        """Return the world size, or None if the degrees determine it. `given` comes from a launcher or --world."""
        return given or (self.world if self.dp == "auto" else None)


class TrainConfig(Section):
    """The `train` section: run length, batch sizes, precision, activation checkpointing and resuming."""

    epochs: Count = 1
    steps: CountOrNull = None
    global_batch: CountOrAuto = "auto"
    micro_batch: Count = 1
    dtype: Dtype = "auto"
    recompute: Literal["none", "full", "keep_attention"] = "none"
    offload: Flag = False
    mlp_tile: Annotated[NonNegativeInt, IN_TOKENS] = Field(
        default=0, description="a number of tokens, or 0 to turn tiling off"
    )
    seed: int = Field(default=0, strict=True, ge=0, lt=2**63, description="a non-negative integer below 2^63")
    deterministic: Flag = False
    resume: Location = Field(default="auto", description="auto, never or a checkpoint's folder")
    allow_changes: Flag = False
    eval_every: NonNegativeInt = Field(default=0, description="a number of steps, or 0 to evaluate only at the end")
    skip_nonfinite: NonNegativeInt = Field(default=0, description="a number of steps, or 0 to skip none")
    timeout: float = Field(
        default=600.0, strict=True, gt=0, le=1e6, description="a number of seconds above 0 and at most 1000000"
    )

    @field_validator("offload")
    @classmethod
    def _offload_needs_recompute(cls, offload: bool, info: ValidationInfo) -> bool:
        if offload and info.data.get("recompute") == "none":
            raise ValueError("false while train.recompute is none, because offloading needs activation checkpointing")
        return offload


class OptimConfig(Section):
    """The `optim` section: AdamW, gradient clipping and the learning-rate schedule."""

    lr: NonNegative = 1.0e-5
    min_lr: NonNegative = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: NonNegative = 0.03
    betas: tuple[Fraction, Fraction] = Field(
        default=(0.9, 0.95), description="two numbers that are at least 0 and below 1, such as [0.9, 0.95]"
    )
    eps: Positive = 1.0e-8
    clip: NonNegative = 1.0
    weight_decay: NonNegative = 0.0
    offload: Flag = False

    @field_validator("min_lr")
    @classmethod
    def _not_above_the_peak(cls, min_lr: float, info: ValidationInfo) -> float:
        if min_lr > info.data.get("lr", min_lr):
            raise ValueError(f"at most optim.lr, which is {info.data['lr']}")
        return min_lr

    @field_validator("warmup")
    @classmethod
    def _fraction_or_steps(cls, warmup: float) -> float:
        if warmup > 1 and warmup % 1:
            raise ValueError("a fraction of all steps (below 1), or an integer number of steps")
        return warmup


class LoraConfig(Section):
    """The `lora` section. A rank of 0 means full-parameter training."""

    rank: NonNegativeInt = Field(default=0, description="a positive integer, or 0 for no LoRA")
    alpha: Positive = 16.0
    dropout: Fraction = Field(default=0.0, description="a number that is at least 0 and below 1")
    targets: Targets = Field(
        default=ALL_LINEAR, description="all-linear, module names such as [q_proj, v_proj], or a regular expression"
    )
    path: Location | None = Field(default=None, description="null, or a PEFT adapter's folder or hub id")
    also_train: Names = Field(default=(), description="a list of module names, such as [embed_tokens, lm_head]")
    rank_pattern: dict[_Name, Count] = Field(
        default_factory=dict, description="a mapping from patterns to ranks, such as {experts.down_proj: 2}"
    )
    alpha_pattern: dict[_Name, Positive] = Field(
        default_factory=dict, description="a mapping from patterns to numbers above 0, such as {experts.down_proj: 4}"
    )

    @field_validator("targets")
    @classmethod
    def _compiles(cls, targets: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(targets, tuple):
            return tuple(sorted(set(targets)))  # The order must not make it a different job.
        try:
            re.compile(targets)
        except re.error as error:
            raise ValueError(f"all-linear, a list of module names or a valid regular expression ({error})") from None
        return targets


class MoeConfig(Section):
    """The `moe` section: load balancing by an auxiliary loss or by expert bias updates."""

    balance_loss: NonNegative = 0.0
    bias_rate: NonNegative = 0.0


class OutputConfig(Section):
    """The `output` section: the run folder, checkpoints and logging."""

    dir: Location = Field(default="runs/xsp", description="the path of a folder")
    save_every: int = Field(default=500, strict=True, ge=0, lt=2**31, description="a number of steps, or 0 for never")
    keep: Count = 2
    async_save: Flag = False
    tensorboard: Flag = False
    report_to: Annotated[
        tuple[Literal["tensorboard", "wandb", "swanlab", "mlflow"], ...], BeforeValidator(_names_in_order)
    ] = Field(default=(), description="a list of tensorboard, wandb, swanlab and mlflow")


class ProfileConfig(Section):
    """The `profile` section: the steps and ranks to trace."""

    steps: Annotated[tuple[Count, ...], ONE_OR_MORE] = Field(
        default=(), description="a step, counted from 1, or a list of them such as [3, 4]"
    )
    ranks: Annotated[tuple[NonNegativeInt, ...], ONE_OR_MORE] = Field(
        default=(0,), min_length=1, description="a rank, counted from 0, or a list of one or more such as [0, 7]"
    )


class Config(Section):
    """The complete config of a job. docs/configuration.md describes every key."""

    model: ModelConfig
    data: DataConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    parallel: ParallelConfig = ParallelConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    lora: LoraConfig = LoraConfig()
    moe: MoeConfig = MoeConfig()
    output: OutputConfig = OutputConfig()
    profile: ProfileConfig = ProfileConfig()
