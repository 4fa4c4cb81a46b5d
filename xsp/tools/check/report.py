"""The verdicts, summary lines, warnings and JSON keys that `xsp check` and `xsp plan` have in common."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from xsp.formatting import counted, size_text
from xsp.layout.dims import TP
from xsp.run.diagnostics import oom_hints
from xsp.run.metrics import layout
from xsp.run.trainable import describe_parameters
from xsp.tools.check.request import CheckRequest, Findings
from xsp.tools.check.target import Target
from xsp.tools.dryrun import PeakMemory
from xsp.train.pipeline.simulator import bubble

SEARCH_HINT = "xsp plan --search lists the layouts that fit."
_LARGE_BUBBLE = 0.2
_CHECKPOINTING = {
    "none": "no activation checkpointing",
    "keep_attention": "activation checkpointing except for attention",
    "full": "full activation checkpointing",
}


def verdict(found: Findings) -> str:
    """Return the first line of `xsp check`."""
    if not found.problems:
        warnings = f" with {counted(len(found.warnings), 'warning')}" if found.warnings else ""
        return f"Passed{warnings}: the dry run found no problem."
    if found.too_large and len(found.problems) == 1:
        return "Failed: the job does not fit in the device's memory."
    return f"Failed: the job has {counted(len(found.problems), 'problem')}, listed at the end."


def peak_text(target: Target, peak: int) -> str:
    """Return a phrase such as "28.6 GB per rank, 33% of the A100's 85.9 GB (80 GiB)"."""
    if not target.memory:
        return f"{size_text(peak)} per rank"
    ratio = peak / target.memory
    fraction = f"{ratio:.0%} of" if ratio < 2 else f"{ratio:.1f} times"
    capacity = f"{size_text(target.memory)} ({target.memory / 2**30:.0f} GiB)"
    return f"{size_text(peak)} per rank, {fraction} the {target.name.upper()}'s {capacity}"


def overhead_text(request: CheckRequest, peak: int) -> str:
    """Return a sentence that adds the estimates of communicators' buffers and allocator slack to the tensors' peak."""
    overhead, capacity = request.overhead, request.target.memory
    assert capacity
    total, slack = overhead.total(peak), f"{size_text(overhead.slack(peak))} of allocator slack"
    buffers = f"{size_text(overhead.buffers)} of buffers for {counted(overhead.communicators, 'communicator')} and "
    return (
        f"With an estimated {buffers * bool(overhead.communicators)}{slack}, a rank needs about {size_text(total)} "
        f"({total / capacity:.0%})."
    )


def memory_advice(request: CheckRequest, peak: PeakMemory) -> str:
    """Return the settings that would shrink the largest kind of tensor at the peak."""
    hints = oom_hints(request.config, max(peak.kinds, key=peak.kinds.__getitem__))
    if request.overhead.buffers > max(peak.kinds.values()):
        hints = f"a smaller {request.target.overhead.variable}, {hints}"
    return f"Try {hints}."


def layout_text(request: CheckRequest) -> str:
    """Return a phrase such as "32 ranks (dp 8 x sp 4), ZeRO-3, full activation checkpointing"."""
    zero, train = request.config.parallel.zero, request.config.train
    parts = [layout(request.dims), f"ZeRO-{zero}" if zero else "no ZeRO", _CHECKPOINTING[train.recompute]]
    dims = request.dims
    options = {
        "chunked MLP": train.mlp_tile,
        "offloaded activations": train.offload,
        "offloaded optimizer": request.config.optim.offload,
        f"{dims.pp_chunks} virtual stages per rank": dims.pp_chunks > 1,
        "zero-bubble schedule": request.schedule.splits_backward,
    }
    return ", ".join([*parts, *filter(options.get, options)])


def summary(request: CheckRequest) -> list[str]:
    """Return the lines that describe the job."""
    sampler, target = request.sampler, request.target
    return [
        f"Model    {request.config.model.path}, {describe_parameters(request.model)}",
        f"Target   {target.name}, {target.backend}, {request.dtype}",
        f"Layout   {layout_text(request)}",
        f"Batch    {counted(sampler.global_batch, 'pack')} of up to {request.config.data.seq_len:,} tokens per step, "
        f"in {micro_batches_text(request.micro_batches)} of {counted(sampler.micro_batch, 'pack')} per dp rank",
    ]


def micro_batches_text(number: int) -> str:
    return f"{number:,} micro-batch{'es' * (number != 1)}"


def warnings(request: CheckRequest) -> Iterator[str]:
    """Yield a warning for each setting that is valid but probably slow or unintended."""
    dims, sampler = request.dims, request.sampler
    concurrent = dims.dp * sampler.micro_batch
    if (idle := bubble(schedule := request.schedule)) > _LARGE_BUBBLE:
        enough = next(n for n in count(schedule.batches) if bubble(schedule._replace(batches=n)) <= _LARGE_BUBBLE)
        others = ["train.micro_batch=1"] * (sampler.micro_batch > 1)
        others += ["a larger parallel.pp_chunks"] * (dims.pp * (dims.pp_chunks + 1) <= len(request.model.layers))
        others += ["parallel.pp_schedule=zero-bubble"] * (not schedule.splits_backward)
        yield (
            f"The pipeline bubble is {idle:.0%} of each step, with {dims.pp} stages and "
            f"{micro_batches_text(request.micro_batches)}. train.global_batch={enough * concurrent} would give "
            f"{micro_batches_text(enough)} and a bubble of at most {_LARGE_BUBBLE:.0%}."
            + f" At the same global batch, compare xsp plan's step times with {' or '.join(others)}."
            * bool(others)
        )
    if dims.pp_chunks > 1 and (virtual := dims.pp * dims.pp_chunks) > len(request.model.blocks):
        yield (
            f"The pipeline has {virtual:,} virtual stages for {counted(len(request.model.layers), 'layer')}, so some "
            "only pass their input on. Use a smaller parallel.pp_chunks."
        )
    if (remainder := sampler.global_batch % concurrent) and request.sp_degrees[-1] <= dims.sp:
        below = sampler.global_batch - remainder
        nearest = " or ".join(str(n) for n in (below, below + concurrent) if n)
        yield (
            f"train.global_batch is {sampler.global_batch}, which is not divisible by dp x train.micro_batch = "
            f"{concurrent}, so some ranks are idle in every step. Use {nearest} to avoid that."
        )
    devices, node_of = request.target.hardware.devices_per_node, request.target.hardware.node_of
    if request.target.memory and any(node_of(ranks[0]) != node_of(ranks[-1]) for ranks in dims.groups(TP)):
        yield f"A tp group spans several nodes of {counted(devices, 'device')}, so every layer waits for the network."
    if any(parameter.experts for parameter in request.model.parameters.values()):
        yield (
            "MoE routing depends on the weights, so the dry run assumes that all experts get equally many tokens. "
            "A rank with a busier expert needs more memory."
        )


def json_fields(request: CheckRequest | None, found: Findings) -> dict[str, Any]:
    """Return the keys of --json that both commands have. If the config was rejected, unknown values are None."""
    return {
        "ok": not found.problems,
        "peak_memory": found.peak and found.peak.total,
        "memory_estimate": _memory_estimate(request, found.peak.total) if request and found.peak else None,
        "host_memory": found.peak and found.host,
        "device_memory": request and request.target.memory,
        "world": request and request.dims.world,
        "mesh": request and request.dims.degrees,
        "micro_batches": request and request.micro_batches,
        "parameters": request and request.model.parameter_count,
        "trainable_parameters": request and request.model.trainable_count,
        "target": request and request.target.name,
        "backend": request and request.target.backend,
        "dtype": request and request.dtype,
        "problems": found.problems,
        "warnings": found.warnings,
    }


def _memory_estimate(request: CheckRequest, peak: int) -> dict[str, int] | None:
    if not request.target.memory:
        return None
    overhead = request.overhead
    return {
        "communicators": overhead.communicators,
        "communicator_buffers": overhead.buffers,
        "allocator_slack": overhead.slack(peak),
        "total": overhead.total(peak),
    }


def bullet_list(noun: str, items: list[str]) -> list[str]:
    """Return a heading such as "2 warnings:" and a bullet for each item, or no lines if there are no items."""
    return [f"{counted(len(items), noun)}:", *(f"- {item}".replace("\n", "\n  ") for item in items)] if items else []


def paragraphs(*groups: list[str]) -> str:
    """Join groups of lines, with a blank line between the groups that are not empty."""
    return "\n\n".join("\n".join(lines) for lines in groups if lines)
