"""The parallel degrees (dp, sp, tp, pp, ep), the numbering of ranks, and the ranks of each process group."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from xsp.errors import InputError, raise_problems, unknown

AXES = ("pp", "dp", "sp", "tp")
"""The mesh axes in their default order, outermost first. ep is not among them, since it reuses the dp and sp ranks."""
ZERO_BUBBLE, EVEN = "zero-bubble", "even"
_ENOUGH_WIDENING = 8
"""Once this many sp groups can join for a micro-batch, larger groups would rarely be worth their communicators."""
_ATTENTIONS = ("auto", "ulysses", "ring")


@dataclass(frozen=True)
class GroupSpec:
    """A partition of all ranks into process groups. The members of a group differ only along `axes`.

    `labels` optionally splits each group further. It has one entry per member, in ascending rank order, and members
    with equal labels stay together. This describes part of an axis, such as the replicas of a KV head or of an expert.
    """

    axes: tuple[str, ...]
    labels: tuple[int, ...] | None = None
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        for axis in self.axes:
            if axis not in AXES:
                raise unknown("mesh axis", axis, AXES)

    def __str__(self) -> str:
        return self.name or ("part of " if self.labels else "") + " x ".join(self.axes)


SELF = GroupSpec(())
SP = GroupSpec(("sp",))
TP = GroupSpec(("tp",))
DP_SP = GroupSpec(("dp", "sp"))
STAGE = GroupSpec(("dp", "sp", "tp"))
"""The ranks of one pipeline stage."""
WORLD = GroupSpec(AXES)


@dataclass(frozen=True)
class ParallelDims:
    """The parallel degrees of a job. Every axis exists, even if its degree is 1."""

    dp: int = 1
    sp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    attention: str = "auto"
    """How attention is distributed over an sp (context-parallel) group: auto, ulysses or ring."""
    ring: int | None = None
    """The ring degree of hybrid attention. The Ulysses degree is sp / ring. With None, the planner chooses."""
    tp_sequence_parallel: bool = True
    """Megatron's sequence parallelism: a tp group splits its tokens outside attention and the MLP."""
    order: tuple[str, ...] = AXES
    """The axes, outermost first. Ranks that differ only along the last axis have consecutive numbers."""
    pp_layers: tuple[int, ...] | str | None = None
    """The number of layers in each stage or each virtual stage, or `EVEN`. With None, the stages get equal costs."""
    pp_schedule: str = "1f1b"
    pp_chunks: int = 1
    """The number of virtual stages on each pipeline stage."""

    def __post_init__(self) -> None:
        for axis, degree in self.degrees.items():
            _check_degree(axis, degree)
        if self.attention not in _ATTENTIONS:
            raise unknown("attention", str(self.attention), _ATTENTIONS)
        if self.ring is not None:
            _check_degree("ring", self.ring)
        raise_problems(self._problems())

    def _problems(self) -> Iterator[str]:
        if self.dp * self.sp % self.ep:
            yield (
                f"ep is {self.ep}, which does not divide dp x sp = {self.dp} x {self.sp}. Expert groups are formed "
                f"from those ranks, so ep can be {divisors(self.dp * self.sp)}. For a larger ep, increase dp."
            )
        if sorted(self.order) != sorted(AXES):
            yield f"order is [{', '.join(self.order)}], but must name each of {', '.join(AXES)} once."
        if isinstance(self.pp_layers, tuple) and len(self.pp_layers) not in (self.pp, self.pp * self.pp_chunks):
            virtual = f" It may also have one for each of the {self.pp * self.pp_chunks} virtual stages."
            yield (
                f"pp_layers is {list(self.pp_layers)}, but needs one layer count per stage, and pp is {self.pp}."
                + virtual * (self.pp_chunks > 1)
            )
        if self.pp_schedule == "interleaved" and self.pp_chunks == 1:
            yield "pp_schedule is interleaved, but pp_chunks is 1. Set parallel.pp_chunks to 2 or more."
        if self.ring and self.sp % self.ring:
            yield f"ring is {self.ring}, which does not divide sp {self.sp}. It can be {divisors(self.sp)}."

    @classmethod
    def fit(
        cls, world: int, *, dp: int | None = None, sp: int = 1, tp: int = 1, pp: int = 1, **rest: Any
    ) -> "ParallelDims":
        """Return the degrees for exactly `world` ranks. By default, `dp` is `world` divided by the other degrees."""
        others = cls(sp=sp, tp=tp, pp=pp).world
        if dp is not None:
            _check_degree("dp", dp)
        if world % others or dp not in (None, world // others):
            given = {axis: n for axis, n in {"dp": dp, "sp": sp, "tp": tp, "pp": pp}.items() if n not in (None, 1)}
            degrees = " x ".join(f"{axis} {n}" for axis, n in (given or {"dp": 1}).items())
            need = f"a multiple of {others}" if dp is None else str(dp * others)
            axis, other_degrees = ("tp", sp * pp) if world % tp else ("pp", sp * tp) if world % pp else ("sp", tp * pp)
            fits = ", ".join(str(n) for n in range(1, world + 1) if world % (n * other_degrees) == 0)
            advice = f" With dp left to auto, {axis} can be {fits}." if fits else ""
            advice = advice if world % others else f" dp can be {world // others}, or auto.{advice}"
            raise InputError(f"The number of ranks is {world}, but {degrees} needs {need}.{advice}")
        return cls(world // others, sp, tp, pp, **rest)

    @cached_property
    def degrees(self) -> dict[str, int]:
        return {"dp": self.dp, "sp": self.sp, "tp": self.tp, "pp": self.pp, "ep": self.ep}

    @property
    def only_ulysses(self) -> bool:
        """Whether attention is always pure Ulysses, so that the load does not depend on which tokens a rank holds."""
        return self.ring == 1 or (self.ring is None and self.attention == "ulysses")

    @property
    def world(self) -> int:
        return self.dp * self.sp * self.tp * self.pp

    def index(self, axis: str, rank: int) -> int:
        """Return the coordinate of `rank` along `axis`."""
        if axis == "ep":
            outer, inner = (axis for axis in self.order if axis in DP_SP.axes)
            return (self.index(outer, rank) * self.degrees[inner] + self.index(inner, rank)) % self.ep
        if axis not in AXES:
            raise unknown("mesh axis", axis, self.degrees)
        stride = math.prod(self.degrees[inner] for inner in self.order[self.order.index(axis) + 1 :])
        return rank // stride % self.degrees[axis]

    def groups(self, group_spec: GroupSpec) -> tuple[tuple[int, ...], ...]:
        """Return the ranks of each group of `group_spec`, in ascending order. Every rank is in exactly one group."""
        return _groups(self, group_spec)

    @cached_property
    def experts(self) -> GroupSpec:
        """The expert-parallel groups: `ep` consecutive ranks of dp x sp, which together hold each expert once."""
        return GroupSpec(DP_SP.axes, tuple(index // self.ep for index in range(self.dp * self.sp)), "ep")

    def position(self, rank: int) -> int:
        """Return the number of `rank` among the dp x sp ranks, counted so that an sp group is consecutive."""
        return self.index("dp", rank) * self.sp + self.index("sp", rank)

    @cached_property
    def sp_degrees(self) -> tuple[int, ...]:
        """The sizes that a micro-batch's sp group may have, in ascending order. Each divides the next."""
        narrower = accumulate(_prime_factors(self.sp), mul, initial=1) if self.dp > 1 else [self.sp]
        factors = pairwise(accumulate(_prime_factors(self.dp), mul, initial=1))
        wider = [self.sp * factor for before, factor in factors if before < _ENOUGH_WIDENING]
        return tuple(degree for degree in (*narrower, *wider) if degree % (self.ring or 1) == 0)

    def sp_group(self, degree: int) -> GroupSpec:
        """Return the groups of `degree` ranks with consecutive positions."""
        return SP if degree == self.sp else _sp_group(self, degree)

    def with_sp(self, degree: int) -> "ParallelDims":
        """Return the degrees of a micro-batch whose dp x sp ranks form sp groups of `degree`. No other axis changes."""
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in DP_SP.axes}
        return _Regrouped(dp=self.dp * self.sp // degree, sp=degree, job=self, **own)

    def pp_neighbors(self, stage: int) -> GroupSpec:
        """Return the two-rank groups that pair `stage` with the next stage, `stage` + 2 with its next, and so on."""
        return GroupSpec(("pp",), tuple((other + stage % 2) // 2 for other in range(self.pp)), "pp")

    def pp_link(self, stage: int, peer: int) -> GroupSpec:
        """Return the groups that connect two neighbouring stages, or the last stage and the first."""
        if abs(stage - peer) <= 1:
            return self.pp_neighbors(min(stage, peer))
        return replace(self.tied_embedding_group((stage, peer)), name="pp")

    @property
    def single_stage(self) -> "ParallelDims":
        """The degrees of one pipeline stage."""
        return replace(self, pp=1, pp_layers=None, pp_schedule="1f1b", pp_chunks=1)

    def tied_embedding_group(self, stages: Sequence[int]) -> GroupSpec:
        """Return the groups that connect `stages`. A rank of any other stage is alone in its group."""
        return GroupSpec(
            ("pp",), _numbered([None if stage in stages else stage for stage in range(self.pp)]), "tied stages"
        )

    def replica_group(self, key: Callable[[int], Hashable]) -> GroupSpec:
        """Return the groups of ranks that are in the same pipeline stage and have the same `key(rank)`."""
        ranks = self.groups(STAGE)[0]
        labels = _numbered([key(rank) for rank in ranks])
        if labels == _numbered([self.index("tp", rank) for rank in ranks]):
            return DP_SP
        return GroupSpec(STAGE.axes, labels) if any(labels) else STAGE

    def subgroup(self, group_spec: GroupSpec, key: Callable[[int], Hashable]) -> GroupSpec:
        """Split the groups of `group_spec` further, by the `key` of each member's index in its group."""
        seen: Counter[int] = Counter()
        keys = []
        for label in group_spec.labels or (0,) * len(self.groups(group_spec)[0]):
            keys.append((label, key(seen[label])))
            seen[label] += 1
        return GroupSpec(group_spec.axes, _numbered(keys))


@dataclass(frozen=True)
class _Regrouped(ParallelDims):
    """The result of `with_sp`. Its ranks are numbered as in the `job`, in which dp and sp need not be adjacent axes."""

    job: ParallelDims = field(kw_only=True)

    def index(self, axis: str, rank: int) -> int:
        if axis == "sp":
            return _sp_indices(self)[rank]
        return self.job.position(rank) // self.sp if axis == "dp" else self.job.index(axis, rank)

    def groups(self, group_spec: GroupSpec) -> tuple[tuple[int, ...], ...]:
        return self.job.groups(self.job.sp_group(self.sp) if group_spec == SP else group_spec)


class RankCoord(NamedTuple):
    """A rank and the parallel degrees of its job. This is enough to shard a pack without a backend."""

    dims: ParallelDims
    rank: int

    def with_sp(self, degree: int) -> "RankCoord":
        return RankCoord(self.dims.with_sp(degree), self.rank)

    def members(self, group_spec: GroupSpec) -> tuple[int, ...]:
        """Return the ranks of this rank's group."""
        return next(ranks for ranks in self.dims.groups(group_spec) if self.rank in ranks)


def divisors(number: int) -> str:
    """Return the divisors of `number` as a comma-separated list, for error messages."""
    return ", ".join(str(n) for n in range(1, number + 1) if number % n == 0)


def _numbered(keys: Sequence[Hashable]) -> tuple[int, ...]:
    """Replace each key with an integer label, numbered in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


@lru_cache(maxsize=64)
def _groups(dims: ParallelDims, group_spec: GroupSpec) -> tuple[tuple[int, ...], ...]:
    ranks = np.arange(dims.world).reshape([dims.degrees[axis] for axis in dims.order])
    outer_first = sorted(range(len(AXES)), key=lambda position: dims.order[position] in group_spec.axes)
    size = math.prod(dims.degrees[axis] for axis in group_spec.axes)
    rows = ranks.transpose(outer_first).reshape(dims.world // size, size)
    labels = np.array(group_spec.labels or (0,) * size)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return tuple(tuple(row[part].tolist()) for row in rows for part in members)


@lru_cache(maxsize=64)
def _sp_group(dims: ParallelDims, degree: int) -> GroupSpec:
    return GroupSpec(DP_SP.axes, _numbered([dims.position(rank) // degree for rank in dims.groups(DP_SP)[0]]), "sp")


@lru_cache(maxsize=64)
def _sp_indices(dims: ParallelDims) -> dict[int, int]:
    return {rank: index for ranks in dims.groups(SP) for index, rank in enumerate(ranks)}


def _prime_factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [smallest, *_prime_factors(number // smallest)] if smallest else []


def _check_degree(axis: str, degree: object) -> None:
    if not isinstance(degree, int) or isinstance(degree, bool) or degree < 1:
        raise InputError(f"{axis} must be a positive integer, not {degree!r}.")
