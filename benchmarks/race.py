"""The rows that time whole training steps."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import ours, verdict
from benchmarks.crew import crew
from benchmarks.figure import Figure
from benchmarks.options import Options
from benchmarks.reading import Reading
from benchmarks.workload import Workload, one_document, short_documents, write_model
from xsp.config.schema import OptimConfig
from xsp.errors import InputError
from xsp.layout.pack import Pack

_PEERS = ("deepspeed", "deepspeed-hf", "transformers")
FRAMEWORKS = ("torch-cpu", "mindspore-cpu")
CONTENDERS = ("xsp", *_PEERS, *FRAMEWORKS)
_EVEN_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}


def long(options: Options) -> Iterator[Figure]:
    pack = one_document(options.model, options.tokens or 4096)
    return _row(options, ("xsp", "deepspeed", "transformers"), pack, "bfloat16", {})


def short(options: Options) -> Iterator[Figure]:
    pack = short_documents(options.model, options.tokens or 4096)
    return _row(options, ("xsp", "deepspeed", "transformers"), pack, "bfloat16", {})


def even(options: Options) -> Iterator[Figure]:
    return _row(options, ("xsp", *_PEERS), one_document(options.model, options.tokens or 4096), "bfloat16", _EVEN_HEADS)


def frameworks(options: Options) -> Iterator[Figure]:
    return _row(options, FRAMEWORKS, one_document(options.model, options.tokens or 1024), "float32", {})


def _row(options: Options, names: Sequence[str], pack: Pack, dtype: str, shape: dict[str, Any]) -> Iterator[Figure]:
    """The first contender meets the others one at a time, since all at once might not fit in memory."""
    chosen = options.among(names)
    if not chosen:
        return
    _check(chosen, len(pack), options.ranks)
    with tempfile.TemporaryDirectory() as folder:
        depth = {"num_hidden_layers": options.layers} if options.layers else {}
        write_model(options.model, Path(folder), shape | depth, pretrained=not shape)
        work = Workload(Path(folder), pack, dtype, options.ranks, OptimConfig())
        for heat in [(chosen[0], other) for other in chosen[1:]] or [chosen]:
            yield from verdict.figures(_heat(heat, work, options.warmup + options.rounds), options.warmup)


def _check(names: Sequence[str], tokens: int, ranks: int) -> None:
    if any(name.startswith("deepspeed") for name in names):
        if not find_spec("deepspeed"):
            raise InputError("DeepSpeed is not installed. `make bench` installs it.")
        if ranks < 2 or tokens % ranks:
            raise InputError(f"DeepSpeed needs equal shards on 2 or more ranks, not {tokens} tokens on {ranks}.")


def _heat(names: Sequence[str], work: Workload, steps: int) -> verdict.Readings:
    readings: dict[str, list[Reading]] = {name: [] for name in names}
    with ExitStack() as stack:
        turns = {name: stack.enter_context(_crew(name, work)) for name in names}
        for number in range(1, steps + 1):
            for name, turn in turns.items():
                ranks = turn()
                step = max(ranks)._replace(peak_bytes=max(rank.peak_bytes for rank in ranks))
                readings[name].append(step)
                shown = f"{step.seconds:.2f} s, loss {step.loss:.4f}, gradient norm {step.grad_norm:.4f}"
                print(f"    step {number} of {name}: {shown}", file=sys.stderr)
            verdict.require_agreement(readings, work.dtype)
    return readings


def _crew(name: str, work: Workload) -> AbstractContextManager[Callable[[], list[Reading]]]:
    if name in _PEERS:
        backend = os.environ.get("XSP_BACKEND", "")
        environment = {"XSP_BACKEND": backend if backend.startswith("torch") else "torch"}
        return crew(name, 1 if name == "transformers" else work.ranks, partial(_prepare_peer, name, work), environment)
    return crew(name, work.ranks, partial(ours.prepare, work), {"XSP_BACKEND": name} if name in FRAMEWORKS else {})


def _prepare_peer(name: str, work: Workload) -> Callable[[], Reading]:
    from benchmarks import peer  # xsp's own ranks must not pay for importing transformers.

    return peer.prepare(name, work)
