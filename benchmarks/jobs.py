"""Two benchmarks on whole jobs: `uneven` for `parallel.balance`, and `saving` for `output.async_save`."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import xsp
from benchmarks.measurement import Result
from benchmarks.options import Options
from xsp.config.load import as_arguments

_SHORT = 64


def uneven(options: Options) -> Iterator[Result]:
    for dtype in ("float32", "bfloat16"):
        yield from _uneven(options, options.tokens or 12_288, dtype)


def _uneven(options: Options, tokens: int, dtype: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        job = _job(Path(name), options, [tokens, *[_SHORT] * (tokens // _SHORT)], width=256, layers=2) | {
            "train.dtype": dtype
        }
        job |= {"data.seq_len": tokens, "train.steps": options.warmup + 2, "output.save_every": 0}
        times: dict[str, list[float]] = {"none": [], "auto": []}
        for number, balance in product(range(options.rounds), times):
            result = xsp.fit(job | {"parallel.balance": balance, "output.dir": Path(name, f"{balance}-{number}")})
            times[balance] += [line["seconds"] for line in result.history[options.warmup :]]
        seconds = {balance: statistics.median(own) for balance, own in times.items()}
        for balance, own in times.items():
            yield Result(f"{dtype}, parallel.balance={balance}: step time", seconds[balance], "s", own)
        command = [sys.executable, "-m", "xsp", "plan", *as_arguments(job), "--json"]
        plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["balance"]
    yield Result(f"{dtype}, none / auto, measured", seconds["none"] / seconds["auto"], "times")
    predicted = plan["none"]["estimated_seconds"] / plan["auto"]["estimated_seconds"]
    yield Result(f"{dtype}, none / auto, predicted by xsp plan", predicted, "times")


class _Stalls(xsp.Callback):
    """Records the time between the ends of two steps, less the later step's own time."""

    def __init__(self) -> None:
        self.after: dict[int, float] = {}
        self._last = time.perf_counter()

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        now = time.perf_counter()
        self.after[metrics["step"] - 1], self._last = now - self._last - metrics["seconds"], now


def saving(options: Options) -> Iterator[Result]:
    tokens, every, saves = options.tokens or 512, 6, options.warmup + options.rounds
    with tempfile.TemporaryDirectory() as name:
        job = _job(Path(name), options, [tokens] * 2, width=1024, layers=4)
        job |= {"data.seq_len": tokens, "train.steps": every * (saves + 1) - 1, "output.save_every": every}
        stalls = {}
        for kind in ("blocking", "async"):
            settings = {"output.async_save": kind == "async", "output.dir": Path(name, kind)}
            history = xsp.fit(job | settings, callbacks=[seen := _Stalls()]).history
            firsts = range(every * (options.warmup + 1), every * saves + 1, every)
            each = [sum(seen.after.get(step, 0.0) for step in range(first, first + every)) for first in firsts]
            stalls[kind] = statistics.median(each)
            yield Result(f"{kind}: stall per save", stalls[kind], "s", each)
            yield Result(f"{kind}: mean step time", statistics.mean(line["seconds"] for line in history[every:]), "s")
    yield Result("stall, async / blocking", stalls["async"] / stalls["blocking"], "times")


def _job(folder: Path, options: Options, lengths: list[int], width: int, layers: int) -> dict[str, Any]:
    """Write a Llama's config and documents of these lengths, and return a job on two dp ranks."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": options.layers or layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    config = {"model_type": "llama", "vocab_size": 1024, "max_position_embeddings": max(lengths), **sizes, **heads}
    (folder / "config.json").write_text(json.dumps(config))
    draw = np.random.default_rng(0)
    records = (json.dumps({"input_ids": draw.integers(0, 1024, length).tolist()}) for length in lengths)
    (data := folder / "data.jsonl").write_text("\n".join(records))
    return {"model.path": folder, "model.init": "random", "data.path": data, "parallel.dp": 2}
