"""A result as text for people."""

from collections.abc import Iterator
from itertools import groupby

from xsp.api.kernels import PORTABLE
from xsp.parity.result import Check, Comparison, Result, Side
from xsp.words import aligned

_MOST_STEPS = 12


def table(result: Result) -> str:
    paragraphs = [list(_side(side)) for side in result.sides]
    for sides, group in groupby(result.comparisons, lambda comparison: comparison.sides):
        paragraphs.append([f"{sides}: the relative error nearest to its limit", *_summary(list(group))])
    # One fault usually shows in every case, and the other cases' first differences are in the summary.
    for comparison in result.differing[:1] or result.comparisons[: len(result.comparisons) == 1]:
        paragraphs.append([f"{comparison.case}, {comparison.sides}", *_detail(comparison)])
    paragraphs.append([*(f"Not compared: {what}" for what in result.not_compared), *result.notes, result.verdict])
    return "\n\n".join(map("\n".join, paragraphs))


def _side(side: Side) -> Iterator[str]:
    versions = [f"{name} {version}" for name, version in side.versions.items()]
    yield f"{side.name}: {', '.join([side.backend] * (side.backend != side.name) + versions)}"
    for dtype, kernels in side.kernels.items():
        portable = [kernel for kernel, used in kernels.items() if used == [PORTABLE]]
        yield from (f"  {dtype} {name}: {', '.join(used)}" for name, used in kernels.items() if name not in portable)
        if portable:
            yield f"  {dtype} {', '.join(portable)}: {PORTABLE}"


def _summary(comparisons: list[Comparison]) -> Iterator[str]:
    kinds = comparisons[0].kinds
    rows = [["case", *kinds, "first difference"]]
    for comparison in comparisons:
        first = comparison.first_difference
        cells = [_cell(comparison.worst(kind)) for kind in kinds]
        rows.append([comparison.case, *cells, first.name if first else "none"])
    return aligned(rows)


def _detail(comparison: Comparison) -> Iterator[str]:
    positions, kinds = comparison.by_position(), comparison.kinds
    shown = sorted(positions, key=lambda position: position == "")
    by_step = isinstance(shown[0], int)
    if by_step and len(shown) > _MOST_STEPS:
        first = comparison.first_difference
        kept = {*shown[:: len(shown) // _MOST_STEPS + 1], shown[-1], first.position if first else shown[0]}
        shown = [step for step in shown if step in kept]
    rows = [[str(at or "whole model"), *(_cell(positions[at].get(kind)) for kind in kinds)] for at in shown]
    limits = [f"{min(check.limit for check in comparison.checks if check.kind == kind):.1e}" for kind in kinds]
    return aligned([["step" if by_step else "block", *kinds], *rows, ["least limit", *limits]])


def _cell(check: Check | None) -> str:
    if check is None:
        return ""
    noise = "" if check.noise is None else f" (rerun {check.noise:.1e})"
    return f"{check.error:.1e}{noise}{' !' if check.differs else ''}"
