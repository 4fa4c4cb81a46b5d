"""Dry runs of a job's ranks, which find errors, mismatched collectives, hangs and a lack of memory (OOM)."""

import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from xsp.api.kernel_choice import forward_of
from xsp.api.kernels import COMPOUND, FALLBACK_SUFFIX, PORTABLE
from xsp.comm.flight_recorder import CollectiveRecord, describe_mismatch
from xsp.errors import XspError
from xsp.formatting import size_text
from xsp.layout.dims import AXES, ParallelDims
from xsp.layout.pack import Pack
from xsp.tools.check.report import SEARCH_HINT, memory_advice
from xsp.tools.check.request import CheckRequest, Findings
from xsp.tools.check.target import USABLE_FRACTION
from xsp.tools.dryrun import DryRun, PeakMemory
from xsp.train.pipeline.simulator import batches_until_peak

_MAX_RANKS_CHECKED_IN_FULL = 8
_NEARLY_FULL = 0.98
"""If a step's micro-batches are shorter than this fraction of the largest, the largest gets a dry run of its own."""


def dry_run_ranks(
    request: CheckRequest, ranks: Sequence[int], found: Findings, *, step: int = 1, complete: bool = False
) -> dict[int, DryRun]:
    """Dry-run `step` on each of `ranks`, and add errors, mismatched collectives and the peak memory to `found`.

    Unless `complete` is set, only the micro-batches up to the peak memory run, because later ones repeat them.
    The result is empty if a rank raised an error.
    """
    limit = batches_until_peak(request.schedule)
    packs = request.packs(ranks, step, None if complete else limit)
    if not (dry_runs := _run_each(request, packs, found)):
        return {}
    if mismatch := first_mismatch({rank: dry_run.collectives for rank, dry_run in dry_runs.items()}):
        found.problems.append(mismatch)
    measured = list(dry_runs.values())
    if request.target.memory:
        largest, sp = request.largest_micro_batch(), request.dims.sp
        first_ranks = {request.dims.index("pp", rank): rank for rank in reversed(ranks)}.values()
        # The widest group may need more memory for the same tokens per rank, since it has more copies of K and V.
        for degree in dict.fromkeys([sp, max(sp, *request.sp_degrees)]):
            fullest = max((len(pack) for own in packs.values() for pack in own if pack.sp == degree), default=0)
            if fullest < len(largest) * degree / sp * _NEARLY_FULL and (degree == sp or request.dataset):
                worst_case = replace(Pack.join([largest] * (degree // sp)), sp=degree)
                measured += _run_each(request, dict.fromkeys(first_ranks, [worst_case] * limit), found).values()
    found.host = max(run.peak.offloaded + run.checkpoint_bytes * request.config.output.async_save for run in measured)
    _check_memory(request, max((dry_run.peak for dry_run in measured), key=lambda peak: peak.total), found)
    return dry_runs


def _run_each(request: CheckRequest, packs: Mapping[int, Sequence[Pack]], found: Findings) -> dict[int, DryRun]:
    dry_runs = {}
    for rank, own in packs.items():
        dry_run = request.dry_run(rank)
        try:
            dry_run.run(request.model, request.config, request.dtype, own)
        except Exception as error:
            found.problems.append(f"Rank {rank} fails at {dry_run.mesh.recorder.place}: {_cause(error)}")
            return {}
        dry_runs[rank] = dry_run
    return dry_runs


def _check_memory(request: CheckRequest, peak: PeakMemory, found: Findings) -> None:
    """Record the peak. If it exceeds the device's memory with its overhead, add a problem, or a warning if close."""
    found.peak, capacity = peak, request.target.memory
    total = request.overhead.total(peak.total)
    if not capacity or total <= capacity * USABLE_FRACTION:
        return
    kinds = ", ".join(f"{kind} {size_text(size)}" for kind, size in peak.kinds.items())
    found.too_large = total > capacity
    (found.problems if found.too_large else found.warnings).append(
        f"At {peak.place}, rank {peak.rank} needs {size_text(peak.total)} for tensors alone ({kinds}), and an "
        f"estimated {size_text(total)} with communicators' buffers and allocator slack. The "
        f"{request.target.name.upper()} has {size_text(capacity)}. {memory_advice(request, peak)} {SEARCH_HINT}"
    )


def representative_ranks(dims: ParallelDims) -> list[int]:
    """Return the ranks to dry-run: all of a small job, or each stage's first rank and its last along each axis.

    These ranks hold the largest and the smallest shard of whatever does not divide evenly. They also include two
    members of each kind of process group, so that collectives can be compared.
    """
    if dims.world <= _MAX_RANKS_CHECKED_IN_FULL:
        return list(range(dims.world))
    strides = {axis: next((r for r in range(dims.world) if dims.index(axis, r)), 0) for axis in AXES}
    offsets = {0, *(strides[axis] * (dims.degrees[axis] - 1) for axis in ("dp", "sp", "tp"))}
    offsets.add(dims.groups(dims.experts)[0][-1])
    return sorted(strides["pp"] * stage + offset for stage in range(dims.pp) for offset in offsets)


def first_mismatch(calls: Mapping[int, Sequence[CollectiveRecord]]) -> str | None:
    """Describe the first collective on which the ranks disagree or would hang, or return None.

    `calls` has each rank's collectives in order. Ranks that are not in `calls` are assumed to behave correctly.
    """
    queues = {rank: deque(entries) for rank, entries in calls.items()}
    progressed = True
    while progressed:
        progressed = False
        for rank, queue in queues.items():
            while queue and not _awaited(rank, queues):
                matched = {member: queues[member].popleft() for member in _members(queue[0], queues)}
                for pair in permutations(matched.items(), 2):
                    if difference := describe_mismatch(*pair[0], *pair[1]):
                        return difference
                progressed = True
    return next((_describe_hang(rank, queues) for rank, queue in queues.items() if queue), None)


def _members(entry: CollectiveRecord, queues: Mapping[int, deque[CollectiveRecord]]) -> list[int]:
    return [rank for rank in queues if rank in entry.ranks]


def _awaited(rank: int, queues: Mapping[int, deque[CollectiveRecord]]) -> list[int]:
    """Return the group members that `rank` waits for, because their next collective is on another communicator."""
    entry = queues[rank][0]
    return [
        member
        for member in _members(entry, queues)
        if not queues[member] or (queues[member][0].channel, queues[member][0].ranks) != (entry.channel, entry.ranks)
    ]


def _describe_hang(rank: int, queues: Mapping[int, deque[CollectiveRecord]]) -> str:
    """Describe a hang. `rank` may be only a victim, so follow the chain of waiting ranks to its end or to a cycle."""
    seen = [rank]
    while queues[other := _awaited(rank, queues)[0]] and other not in seen:
        seen.append(rank := other)
    entry, rest = queues[rank][0], queues[other]
    instead = f"is at {rest[0].place}, in {rest[0]}" if rest else "has ended its step"
    return f"The job would hang. At {entry.place}, rank {rank} waits in {entry} for rank {other}, which {instead}."


def kernel_notes(dry_runs: Mapping[int, DryRun]) -> list[str]:
    """Return a note for each kernel that would fall back to the portable version, or pad or split its input."""
    kernels = [dry_run.mesh.kernels for dry_run in dry_runs.values()]
    notes = {note for own in kernels for note in own.explained}
    explained = {kernel for kernel, choice in notes if choice.endswith(FALLBACK_SUFFIX)}
    ran = (kernel for own in kernels for kernel, used in own.used.items() if PORTABLE in used)
    portable = {forward_of(kernel) for kernel in ran} - COMPOUND
    notes |= {(kernel, f"no fused operator is used, {FALLBACK_SUFFIX}") for kernel in portable - explained}
    return [f"{kernel}: {choice}." for kernel, choice in sorted(notes)]


def _cause(error: Exception) -> str:
    """Describe `error`. An unexpected error also gets the innermost source line that is outside torch."""
    if isinstance(error, XspError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "torch" not in frame.filename]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
