"""The `dpo` benchmark: the time and the memory of a DPO step, beside TRL's `DPOTrainer`."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import xsp
from benchmarks import resident
from benchmarks.measurement import Result
from benchmarks.options import Options
from benchmarks.workers import start_workers
from xsp.errors import XspError
from xsp.launch import Launch

_TOKENS, _LR = 2048, 1e-6
Pairs = list[dict[str, list[int]]]


class _Epoch(NamedTuple):
    """The seconds of each pair, the first step's gradient norm, and the peak resident memory."""

    seconds: list[float]
    grad_norm: float
    peak: int


def dpo(options: Options) -> Iterator[Result]:
    length, draw = (options.tokens or _TOKENS) // 4, np.random.default_rng(0)
    pairs = [
        {name: draw.integers(3, 256, length).tolist() for name in ("prompt_ids", "chosen_ids", "rejected_ids")}
        for _ in range(options.warmup + options.rounds)
    ]
    for checkpointing in (True, False):
        case = f"{'with' if checkpointing else 'without'} activation checkpointing"
        contenders = {
            "xsp": _xsp,
            "TRL": partial(_trl, False),
            "TRL with precompute_ref_log_probs": partial(_trl, True),
        }
        found = {
            name: _on_new_rank(name, partial(run, options.model, pairs, checkpointing))
            for name, run in contenders.items()
        }
        norms = {name: epoch.grad_norm for name, epoch in found.items()}
        if max(norms.values()) > 1.05 * min(norms.values()):
            raise XspError(f"The first gradient norms disagree, so the times cannot be compared: {norms}.")
        seconds = {name: statistics.median(epoch.seconds[options.warmup :]) for name, epoch in found.items()}
        for name, epoch in found.items():
            yield Result(f"{name}, {case}: time per pair", seconds[name], "s", epoch.seconds)
            yield Result(f"{name}, {case}: peak memory", epoch.peak / 1e9, "GB")
        for name in list(found)[1:]:
            yield Result(f"time, xsp / {name}, {case}", seconds["xsp"] / seconds[name], "times")
            yield Result(f"memory, xsp / {name}, {case}", found["xsp"].peak / found[name].peak, "times")


def _on_new_rank(name: str, run: Callable[[], _Epoch]) -> _Epoch:
    with start_workers(name, 1, partial(partial, run), {"XSP_BACKEND": "torch-cpu"}) as measure:
        epoch: _Epoch = measure()[0]
    return epoch


def _xsp(model: str, pairs: Pairs, checkpointing: bool) -> _Epoch:
    settings = {"dtype": "bfloat16", "recompute": "full" if checkpointing else "none"}
    length = 4 * len(pairs[0]["prompt_ids"])
    trainer = xsp.Trainer(
        {"model.path": model, "objective.name": "dpo", "optim.lr": _LR, "train": settings, "data.seq_len": length}
    )
    references = [_timed(partial(trainer.log_probs, [pair])) for pair in pairs]
    steps = [
        _timed(partial(trainer.step, [pair], ref_log_probs=found))
        for pair, (_, found) in zip(pairs, references, strict=True)
    ]
    seconds = [first + second for (first, _), (second, _) in zip(references, steps, strict=True)]
    return _Epoch(seconds, steps[0][1]["grad_norm"], resident.peak())


def _trl(precomputes: bool, model: str, pairs: Pairs, checkpointing: bool) -> _Epoch:
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import DPOConfig, DPOTrainer

    for name in Launch().environment():  # accelerate would otherwise start a process group for this one rank.
        os.environ.pop(name, None)
    ends: list[float] = []
    reference: list[float] = []

    class Timed(DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset  # The pairs are token ids already.

        def _precompute_ref_logps(self, *arguments: Any, **named: Any) -> Any:
            seconds, dataset = _timed(partial(super()._precompute_ref_logps, *arguments, **named))
            reference.append(seconds / len(pairs))
            return dataset

        def get_batch_samples(self, *arguments: Any) -> Any:
            ends.append(time.perf_counter())
            return super().get_batch_samples(*arguments)

    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(
            folder,
            use_cpu=True,
            bf16=True,
            activation_checkpointing=checkpointing,
            precompute_ref_log_probs=precomputes,
            max_length=None,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=_LR,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Timed(model, args=settings, train_dataset=Dataset.from_list(pairs))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    seconds = np.diff([*ends, time.perf_counter()]) + sum(reference)
    return _Epoch(seconds.tolist(), float(trainer.state.log_history[0]["grad_norm"]), resident.peak())


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), work()
    return time.perf_counter() - start, result
