"""Training metrics and console output: a progress bar on a terminal, and otherwise one log line per step."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.segment import Segment, Segments
from rich.text import Text

from xsp.config.schema import LoraConfig
from xsp.errors import InputError
from xsp.formatting import counted
from xsp.layout.dims import ParallelDims
from xsp.nn.model import Model
from xsp.objectives.preference import ACCURACY


@dataclass(frozen=True)
class Metrics:
    """The metrics of one step of the whole job, which form one line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    targets: int
    seconds: float
    compute_seconds: float
    wait_seconds: float
    data_seconds: float
    """The compute, wait and data times add up to `seconds`. All four are measured on rank 0."""
    peak_memory: int
    bytes_sent: int
    tokens_per_second: float
    mfu: float | None = None
    """Model FLOPs utilization: the step's model FLOPs, divided by what the devices could compute in that time."""
    expert_load: float | None = None
    """The tokens of the busiest expert over the mean, in the least balanced MoE layer."""
    eval_loss: float | None = None
    skipped: bool | None = None
    """True if the loss or a gradient was not finite, so that `train.skip_nonfinite` left the update out."""
    objective: Mapping[str, float] = field(default_factory=dict)
    """The objective's own metrics, in training and, with the prefix `eval_`, in the evaluation."""

    @property
    def line(self) -> dict[str, Any]:
        """The metrics that have a value, by name."""
        own = {key: value for key, value in vars(self).items() if value is not None and key != "objective"}
        return {**own, **self.objective}


def check_metric_names(names: Iterable[str]) -> None:
    if taken := {"backend", "layout", *(each.name for each in fields(Metrics))}.intersection(names):
        raise InputError(f"The objective has a metric named {min(taken)!r}, which is the name of one of xsp's own.")


class Report:
    """Prints a command's messages and progress. A `silent` report, as on all ranks but 0, prints nothing."""

    def __init__(self, *, silent: bool = False) -> None:
        # Paths and model names may contain brackets and colons, which must not be read as markup or emoji.
        self._console = Console(quiet=silent, markup=False, emoji=False, highlight=False)

    @property
    def has_colour(self) -> bool:
        return bool(self._console.color_system) and not self._console.no_color

    def say(self, text: str | Text) -> None:
        # A legacy locale cannot encode every path or sample, and that must not stop a command.
        encoding = self._console.encoding
        segments = (Text(text) if isinstance(text, str) else text).render(self._console, end="\n")
        safe = (
            Segment(part.encode(encoding, "backslashreplace").decode(encoding), style) for part, style, _ in segments
        )
        self._console.print(Segments(safe), soft_wrap=True)

    def warn(self, text: str) -> None:
        if not self._console.quiet:
            print(f"xsp: warning: {text}", file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, steps: int, done: int) -> Iterator[Callable[[Metrics], None]]:
        """Display the training progress. Yields the function to call after each step."""
        throughput = _Throughput(steps)
        if not self._console.is_interactive or self._console.quiet:
            yield lambda metrics: self.say(f"step {metrics.step}/{steps}  {throughput.after(metrics)}")
            return
        columns = TextColumn("step {task.completed}/{task.total}"), BarColumn(20), TextColumn("{task.description}")
        with Progress(*columns, console=self._console, refresh_per_second=2) as bar:
            # Keep the cursor visible, because a killed rank could not restore it.
            self._console.show_cursor(True)
            task = bar.add_task("", total=steps, completed=done)
            yield lambda metrics: bar.update(task, completed=metrics.step, description=throughput.after(metrics))


@dataclass
class _Throughput:
    """The throughput and the remaining time, averaged over all steps so far."""

    steps: int
    done: int = 0
    tokens: int = 0
    seconds: float = 0.0
    seconds_at_peak: float = 0.0

    def after(self, metrics: Metrics) -> str:
        """Add a step, and return the text of its progress line."""
        self.done += 1
        self.tokens += metrics.tokens
        self.seconds += metrics.seconds
        self.seconds_at_peak += (metrics.mfu or 0.0) * metrics.seconds
        left = self.seconds / self.done * (self.steps - metrics.step)
        eval_loss = "" if metrics.eval_loss is None else f"  eval_loss {metrics.eval_loss:.4f}"
        mfu = "" if metrics.mfu is None else f"  MFU {self.seconds_at_peak / self.seconds:.1%}"
        speed = f"{self.tokens / self.seconds:,.0f} tokens/s{mfu}"
        loss = "skipped" if metrics.skipped else f"loss {metrics.loss:.4f}"
        if (accuracy := metrics.objective.get(ACCURACY)) is not None:
            loss += f"  accuracy {accuracy:.2f}"
        if (accuracy := metrics.objective.get(f"eval_{ACCURACY}")) is not None:
            eval_loss += f"  eval_accuracy {accuracy:.2f}"
        return f"{loss}{eval_loss}  {speed}  {_clock(left)} left"


def layout(dims: ParallelDims) -> str:
    """Describe a layout, such as "4 ranks (dp 2 x sp 2)"."""
    degrees = " x ".join(f"{axis} {degree}" for axis, degree in dims.degrees.items() if degree > 1)
    if dims.tp > 1 and not dims.tp_sequence_parallel:
        degrees += ", tp without sequence parallelism"
    return counted(dims.world, "rank") + (f" ({degrees})" if degrees else "")


def describe_lora(lora: LoraConfig, model: Model) -> str:
    """Describe the LoRA settings, such as "rank 8, alpha 16, on 14 modules: 8,192 trainable parameters"."""
    trained = counted(sum(map(math.prod, model.trained_shapes.values())), "trainable parameter")
    start = f", from {lora.path}" if lora.path else ""
    return f"rank {lora.rank}, alpha {lora.alpha:g}, on {counted(len(model.adapted), 'module')}: {trained}{start}"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
