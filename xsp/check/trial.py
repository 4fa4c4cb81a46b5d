"""Rehearsing some ranks of a job, and judging what they did."""

import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

from xsp.api.kernels import COMPOUND, DECLINED, PORTABLE
from xsp.check.matching import first_mismatch
from xsp.check.subject import Findings, Subject
from xsp.errors import XspError
from xsp.layout.pack import Pack
from xsp.train.rehearsal import Rehearsal
from xsp.train.troubles import memory_cures
from xsp.words import size_text

_TIGHT = 0.9
_FULL = 0.98
"""A step whose packs are emptier than this share of the fullest says too little about memory."""


def rehearse_ranks(
    subject: Subject, ranks: Sequence[int], found: Findings, *, step: int = 1, whole: bool = False
) -> dict[int, Rehearsal]:
    """Unless `whole`, only as many micro-batches run as fill the pipeline and two more: the rest repeat those."""
    most = telling_batches(subject.grid.pp)
    packs = {rank: subject.packs(rank, step)[: None if whole else most] for rank in ranks}
    if not (rehearsals := _rehearsed(subject, packs, found)):
        return {}
    if mismatch := first_mismatch({rank: rehearsal.entries for rank, rehearsal in rehearsals.items()}):
        found.problems.append(mismatch)
    if room := subject.target.memory:
        heaviest, fullest = {}, subject.fullest()
        if max(len(pack) for own in packs.values() for pack in own) < len(fullest) * _FULL:
            firsts = {subject.grid.index("pp", rank): rank for rank in reversed(ranks)}.values()
            heaviest = _rehearsed(subject, dict.fromkeys(firsts, [fullest] * min(subject.micro_batches, most)), found)
        _judge_memory(subject, room, heaviest or rehearsals, found)
    return rehearsals


def telling_batches(stages: int) -> int:
    """Memory peaks within so many: the pipeline is still full when the gradients' buffers exist."""
    return stages + 2


def _rehearsed(subject: Subject, packs: Mapping[int, Sequence[Pack]], found: Findings) -> dict[int, Rehearsal]:
    rehearsals = {}
    for rank, own in packs.items():
        rehearsal = subject.rehearsal(rank)
        try:
            rehearsal.run(subject.model, subject.config, subject.dtype, own)
        except Exception as error:
            found.problems.append(f"Rank {rank} fails at {rehearsal.mesh.record.place}: {_cause(error)}")
            return {}
        rehearsals[rank] = rehearsal
    return rehearsals


def kernel_notes(rehearsals: Mapping[int, Rehearsal]) -> list[str]:
    """Where a portable kernel would stand in for a fused one, and where input would be padded or split."""
    kernels = [rehearsal.mesh.kernels for rehearsal in rehearsals.values()]
    notes = {note for own in kernels for note in own.explained}
    told = {kernel for kernel, choice in notes if choice.endswith(DECLINED)}
    ran = (kernel for own in kernels for kernel, used in own.used.items() if PORTABLE in used)
    portable = {kernel.removesuffix("_backward") for kernel in ran} - COMPOUND
    notes |= {(kernel, f"no fused operator is used, {DECLINED}") for kernel in portable - told}
    return [f"{kernel}: {choice}." for kernel, choice in sorted(notes)]


def _cause(error: Exception) -> str:
    """An error that xsp did not foresee gets the last line of Python outside the framework."""
    if isinstance(error, XspError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "torch" not in frame.filename]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def _judge_memory(subject: Subject, room: int, rehearsals: dict[int, Rehearsal], found: Findings) -> None:
    rank, peak = max(((rank, own.peak) for rank, own in rehearsals.items()), key=lambda at: sum(at[1].memory.values()))
    if (total := sum(peak.memory.values())) <= room * _TIGHT:
        return
    kinds = ", ".join(f"{kind} {size_text(size)}" for kind, size in peak.memory.items())
    cure = memory_cures(subject.config, max(peak.memory, key=peak.memory.__getitem__))
    found.too_large = total > room
    (found.problems if total > room else found.warnings).append(
        f"At {peak.place}, rank {rank} needs {size_text(total)} for tensors alone ({kinds}), and the "
        f"{subject.target.name} has {size_text(room)}. Try {cure}; xsp plan --search lists the layouts that fit."
    )
