"""The `dealing` benchmark: the time that `parallel.balance` takes, on documents whose lengths have a long tail."""

import statistics
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

import xsp
from benchmarks.measurement import Result
from benchmarks.options import Options
from benchmarks.synthetic import config_of
from xsp.data.packing import bins
from xsp.families import build_model
from xsp.hub.config.hf_config import HFConfig
from xsp.layout.hardware import A100
from xsp.nn.model import Model
from xsp.run.job import dims_of
from xsp.train.balance.balancer import Balancer, StepDocuments

_SEQ_LEN, _DP = 131_072, 8
_QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


@cache
def _model() -> Model:
    return build_model(HFConfig(_QWEN3_8B, "Qwen3-8B"))


def balancer_of(**parallel: Any) -> Balancer:
    """Return the balancer of Qwen3-8B on A100s, by default with dp 8, sp 8 and ZeRO-3."""
    config = config_of(**{"dp": _DP, "sp": 8, "zero": 3} | parallel)
    return Balancer(_model(), config, dims_of(config.parallel, None), "bfloat16", A100)


def steps_of(median: int, sigma: float, packs: int, documents: int = 20_000, dp: int = _DP) -> Iterator[StepDocuments]:
    """Yield an epoch of steps with `packs` packs each, of documents with log-normal lengths."""
    draw = np.random.default_rng(0)
    lengths = draw.lognormal(np.log(median), sigma, documents).clip(2, _SEQ_LEN).astype(np.int64)
    members = list(bins.tight(lengths.tolist(), _SEQ_LEN))
    members = [members[n] for n in draw.permutation(len(members))]
    for start in range(0, len(members), packs):
        own = members[start : start + packs]
        sizes = np.pad(list(map(len, own)), (0, -len(own) % dp)).reshape(-1, dp).tolist()
        chosen = lengths[np.concatenate(own)]
        yield StepDocuments(chosen, chosen - 1.0, sizes, _SEQ_LEN, lambda _: xsp.pack([]))


def dealing(options: Options) -> Iterator[Result]:
    for median, sigma, packs in ((2048, 1.5, 96), (512, 1.6, 24), (256, 1.2, 8)):
        balancer, steps, seconds = balancer_of(), list(steps_of(median, sigma, packs))[:-1], []
        for step in steps:
            start = time.process_time()
            balancer.rounds(step)
            seconds.append(time.process_time() - start)
        count = statistics.mean(len(step.lengths) for step in steps)
        yield Result(f"{packs} packs of {count:,.0f} documents in all, slowest step", max(seconds) * 1e3, "ms", seconds)
