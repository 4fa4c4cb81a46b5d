"""Which rank holds which tokens of a micro-batch, and attends with which heads."""

from collections.abc import Iterable
from dataclasses import dataclass

from xsp.check.subject import Subject
from xsp.layout.grid import SEQUENCE, TENSOR, Seat
from xsp.sequence.attention import Attended
from xsp.sequence.plan import Plan, Tiles
from xsp.train.rehearsal import Rehearsal


@dataclass(frozen=True)
class Attention:
    """The plan of the layers of one shape. Heads are those of the first tp rank."""

    plan: str
    heads: int
    kv_heads: int
    window: int | None
    tiles: Tiles
    """For each rank of the sp group."""


@dataclass(frozen=True)
class Split:
    """Of rank 0's first micro-batch in a step."""

    bounds: list[int]
    ranks: tuple[int, ...]
    """Rank 0's sp group."""
    tokens: tuple[tuple[range, ...], ...]
    """For each of those."""
    tp_ranks: tuple[int, ...]
    tp_tokens: tuple[tuple[range, ...], ...]
    """How those ranks divide rank 0's tokens between layers. It is empty if each has them all."""
    attention: list[Attention]

    @classmethod
    def of(cls, subject: Subject, step: int, rehearsals: Iterable[Rehearsal]) -> "Split":
        grid = subject.grid
        shard = subject.packs(0, step)[0].shard(Seat(grid, 0))
        # Later stages may have layers of other shapes.
        firsts = (one for one in rehearsals if not any(map(one.mesh.index, ("dp", "sp", "tp"))))
        heard = (work for one in firsts for visit in one.visits if not visit.batch for work in visit.announced)
        plans = {(work.shape, work.mask.window): work.plan for work in heard if isinstance(work, Attended)}
        attention = [
            Attention(_named(plan), shape.heads, shape.kv_heads, window, plan.tiles)
            for (shape, window), plan in plans.items()
        ]
        along_sp, along_tp = (grid.groups(team)[0] for team in (SEQUENCE, TENSOR))
        return cls(shard.bounds.tolist(), along_sp, shard.owners, along_tp, shard.portions, attention)


def _named(plan: Plan) -> str:
    if plan.pooled == len(plan.tiles):
        return "Ulysses" if plan.pooled > 1 else "local"
    if plan.streamed:
        return f"a ring of {len(plan.tiles) // plan.pooled}" + f" pools of {plan.pooled}" * (plan.pooled > 1)
    return f"pools of {plan.pooled}" if plan.pooled > 1 else "resident queries"
