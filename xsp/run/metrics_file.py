"""The lines of metrics.jsonl: writing them as strict JSON, and reading them back for TensorBoard and the trackers."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any


def line_of(metrics: Mapping[str, Any]) -> bytes:
    """Return the line of one step. JSON has no NaN and no infinity, so such a value is written as null."""
    values = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()}
    return json.dumps(values, allow_nan=False).encode() + b"\n"


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the metrics that can be plotted: the finite numbers, with true as 1."""
    return {
        key: int(x) if isinstance(x, bool) else x
        for key, x in metrics.items()
        if isinstance(x, int) or (isinstance(x, float) and math.isfinite(x))
    }


def logged_lines(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the values of each step. A resume keeps corrupt lines in the file, and they are skipped here."""
    for line in lines:
        with suppress(ValueError):
            if isinstance(values := json.loads(line), dict) and "step" in scalars(values):
                yield values


def logged_steps(lines: Iterable[bytes]) -> Iterator[dict[str, float]]:
    """Yield the scalars of each step."""
    return map(scalars, logged_lines(lines))
