"""The parallel layouts that a job could use on its ranks, and the config overrides that select them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from xsp.errors import InputError
from xsp.layout.dims import ZERO_BUBBLE, ParallelDims
from xsp.run.job import dims_of, resolve
from xsp.tools.check.request import CheckRequest
from xsp.tools.check.target import USABLE_FRACTION
from xsp.train.trainer import check_teacher

_MLP_TILE = 8192
CHUNKS = (2, 4, 8)

Overrides = dict[str, Any]
"""Config values by dotted key, such as `parallel.sp`."""


def valid_dims(request: CheckRequest) -> Iterator[ParallelDims]:
    """Yield the combinations of parallel degrees that the model allows, with tp inside a node.

    Only three values of ep are tried: 1, the largest that fits in a node, and the largest of all.
    """
    world, devices = request.dims.world, request.target.hardware.devices_per_node
    for tp in (n for n in _divisors(world) if devices % n == 0 and _allows(request, ParallelDims(tp=n))):
        for pp in (n for n in _divisors(world // tp) if _allows(request, ParallelDims(pp=n))):
            ranks = world // tp // pp
            eps = [n for n in _divisors(ranks) if _allows(request, ParallelDims(dp=n, ep=n))]
            for ep in sorted({1, max(n for n in eps if n * tp <= devices), eps[-1]}):
                yield from (ParallelDims(ranks // sp, sp, tp, pp, ep) for sp in _divisors(ranks))


def overrides_for(
    request: CheckRequest, dims: ParallelDims, zero: int, recompute: str, *, tiled: bool = False
) -> Overrides:
    """Return the overrides that select a layout. Keys that the job sets for its own degrees are reset to auto."""
    parallel, train = request.config.parallel, request.config.train
    overrides: Overrides = {
        f"parallel.{axis}": degree
        for axis, degree in dims.degrees.items()
        if degree > 1 or getattr(parallel, axis) not in (1, "auto")
    }
    fixed = (key for key in ("pp_layers", "ring", "zero_group") if getattr(parallel, key) != "auto")
    overrides |= {f"parallel.{key}": "auto" for key in fixed} | {"parallel.zero": zero, "train.recompute": recompute}
    overrides |= schedule_overrides(request, "1f1b", 1)
    overrides |= {"train.mlp_tile": train.mlp_tile or _MLP_TILE} if tiled else {}
    return overrides | ({"train.offload": False} if train.offload and recompute == "none" else {})


def schedule_overrides(request: CheckRequest, schedule: str, chunks: int) -> Overrides:
    """Return the overrides that select a pipeline schedule, leaving out what the job has already."""
    parallel = request.config.parallel
    wanted = {"pp_schedule": schedule, "pp_chunks": chunks}
    return {f"parallel.{key}": value for key, value in wanted.items() if getattr(parallel, key) != value}


def schedules_for(request: CheckRequest, pp: int) -> list[tuple[str, int]]:
    """Return the pipeline schedules to try, each with its number of virtual stages per rank."""
    interleaved = [("interleaved", chunks) for chunks in CHUNKS if pp * chunks <= len(request.model.layers)]
    return [("1f1b", 1), *([*interleaved, (ZERO_BUBBLE, 1)] if pp > 1 else [])]


def with_overrides(request: CheckRequest, overrides: Overrides) -> CheckRequest:
    """Return the job with `overrides` applied and without its dataset, since the search supplies its own packs."""
    sections: dict[str, Overrides] = {}
    for key, value in overrides.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    config = resolve(request.config, **sections)
    return replace(request, config=config, dims=dims_of(config.parallel, request.dims.world), dataset=None)


def as_arguments(overrides: Overrides) -> str:
    """Return `overrides` as command-line arguments."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())


def memory_budget(request: CheckRequest) -> float:
    """Return the bytes that tensors may use on one device, beside the overhead of the job's layout."""
    if request.target.memory is None:
        raise InputError("--search needs to know the device's memory. Pass --target a100 or --target 910b.")
    return request.overhead.room(request.target.memory * USABLE_FRACTION)


def _allows(request: CheckRequest, dims: ParallelDims) -> bool:
    try:
        request.model.check(dims)
        check_teacher(request.config, request.model, dims)
    except InputError:
        return False
    return True


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
