"""The assignment of a step's examples to micro-batches and to sp groups of several sizes. It is a pure function.

An example is a document, or a pair of them. The dp x sp ranks are numbered by `ParallelDims.position`. In a *round*,
each of them runs one micro-batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from xsp.layout.dims import ParallelDims
from xsp.train.balance.costs import CostModel

_MIN_GAIN = 1.03
"""Whole packs are kept unless they are at least this many times slower, since the cost model is not more exact."""


class Share(NamedTuple):
    """One micro-batch: the examples that the `degree` ranks from position `first` on run together."""

    first: int
    degree: int
    examples: list[int]


Round = list[Share]


def share_of(shares: Round, position: int) -> Share:
    return next(share for share in shares if share.first <= position < share.first + share.degree)


@dataclass(frozen=True, eq=False)
class StepWork:
    """A step's examples, and the ranks that can run them."""

    tokens: list[int]
    seconds: list[float]
    """The compute time of each example."""
    costs: CostModel
    dims: ParallelDims
    budget: int
    """The most tokens that `dims.sp` ranks may hold together. Other groups get the same number for each rank."""
    lockstep: bool
    """Whether all ranks wait for each other in every round, as under ZeRO-2, ZeRO-3, ep and pp."""

    def balanced(self, given: list[Round]) -> list[Round]:
        """Return an assignment with as many rounds as `given`, which is itself the result if it is good enough."""
        if self.duration(given, traffic=False) < self.even_share(len(given)) * _MIN_GAIN:
            return given
        best, limit = given, self.duration(given) / _MIN_GAIN
        for found in chain([list(map(self._regrouped, given))], map(self._placed, self._ways_to_batch(len(given)))):
            if found and (seconds := self.duration(found)) < limit:
                best, limit = found, seconds
        return best

    def round_times(self, rounds: Sequence[Round], *, traffic: bool = True) -> list[float]:
        """Return the seconds by which each round extends the time of the rank that finishes last."""
        clocks, ends = np.zeros(self._ranks), [0.0]
        for shares in rounds:
            for first, degree, examples in shares:
                own = clocks[first : first + degree]
                own[:] = (ends[-1] if self.lockstep else own.max()) + self._time(examples, degree, traffic=traffic)
            ends.append(float(clocks.max()))
        return list(np.diff(ends))

    def duration(self, rounds: Sequence[Round], *, traffic: bool = True) -> float:
        """Return the step's time. The slowest round also sets the time to fill and to drain a pipeline."""
        times = self.round_times(rounds, traffic=traffic)
        return sum(times) + max(times) * (self.dims.pp - 1) / self.dims.pp_chunks

    def even_share(self, rounds: int | None = None) -> float:
        """Return each rank's compute time under a perfect balance. With `rounds`, it includes the pipeline's bubble."""
        bubble = (self.dims.pp - 1) / self.dims.pp_chunks / rounds if rounds else 0.0
        return sum(self.seconds) / self._ranks * (1 + bubble)

    def _regrouped(self, packs: Round) -> Round:
        """Deal a round's whole packs to the widest groups, and then the examples within each. That always fits."""
        width = self.dims.sp_degrees[-1]
        groups: list[list[Share]] = [[] for _ in range(self._ranks // width)]
        loads = [0.0] * len(groups)
        for cost, pack in sorted(((self._compute(pack.examples), pack) for pack in packs), reverse=True):
            groups[lightest := loads.index(min(loads))].append(pack)
            loads[lightest] += cost if len(groups[lightest]) < width // self.dims.sp else math.inf
        by_cost = (
            sorted(chain(*(pack.examples for pack in own)), key=self._rank_by_cost.__getitem__) for own in groups
        )
        placed = (self._place(own, number * width, width) for number, own in enumerate(by_cost))
        return [share for own in placed if own for share in own[1]]

    def _placed(self, batches: list[list[int]]) -> list[Round] | None:
        rounds = [self._place(own, 0, self._ranks) for own in batches]
        return [own[1] for own in rounds if own] if all(rounds) else None

    def _ways_to_batch(self, rounds: int) -> Iterator[list[list[int]]]:
        """Yield new divisions of the examples among the rounds: with equal costs, and by length."""
        if (rounds > 1 or self._ranks > self.dims.sp_degrees[-1]) and (even := self._evenly(self._by_cost, rounds)):
            yield even
        if rounds == 1:
            return
        batches: list[list[int]] = [[] for _ in range(rounds)]
        rooms = [self._room(self._ranks)] * rounds
        for n in self._by_cost:
            if (batch := next((batch for batch, room in enumerate(rooms) if room >= self.tokens[n]), None)) is None:
                return
            batches[batch].append(n)
            rooms[batch] -= self.tokens[n]
        yield batches

    def _evenly(self, examples: list[int], rounds: int) -> list[list[int]] | None:
        if rounds == 1:
            return [examples]
        counts = rounds // 2, rounds - rounds // 2
        halves = self._split(examples, *(count * self._ranks for count in counts))
        first, second = map(self._evenly, halves, counts) if halves else (None, None)
        return first and second and first + second

    def _place(self, examples: list[int], first: int, ranks: int) -> tuple[float, Round] | None:
        """Return the time and the shares of the fastest way that is found to run the examples on these ranks.

        The ranks either form one group, or are split in two. `examples` has the most costly first.
        """
        degrees, best = self.dims.sp_degrees, None
        if ranks in degrees:
            best = self._time(examples, ranks), [Share(first, ranks, sorted(examples))]
            if ranks == degrees[0] or (not examples and ranks <= self.dims.sp):
                return best
        unit = max(degree for degree in degrees if degree < ranks)
        sizes = ranks // unit // 2 * unit, -(-ranks // unit // 2) * unit
        halves = self._split(examples, *sizes)
        if not halves or (best and max(self._compute(own) / n for own, n in zip(halves, sizes, strict=True)) > best[0]):
            return best
        left = self._place(halves[0], first, sizes[0])
        right = left and self._place(halves[1], first + sizes[0], sizes[1])
        if not (left and right) or (best and examples and best[0] <= max(left[0], right[0])):
            return best
        return max(left[0], right[0]), left[1] + right[1]

    def _split(self, examples: list[int], ranks_a: int, ranks_b: int) -> tuple[list[int], list[int]] | None:
        """Divide the examples between two sets of ranks, so that both fit in memory and take equally long."""
        tokens, seconds, cheapest = self.tokens, self.seconds, self._cheapest
        a: list[int] = []
        b: list[int] = []
        time_a = time_b = 0.0
        room_a, room_b, rest = self._room(ranks_a), self._room(ranks_b), sum(map(tokens.__getitem__, examples))
        for n in examples:
            length, cost = tokens[n], seconds[n]
            rest -= length
            if length > room_a or length > room_b:
                to_a = room_a >= room_b
            else:  # A side must also take those of the remaining tokens for which the other has no room.
                end_a = time_a + cost + (cheapest * (rest - room_b) if rest > room_b else 0.0)
                end_b = time_b + cost + (cheapest * (rest - room_a) if rest > room_a else 0.0)
                to_a = end_a * ranks_b <= end_b * ranks_a
            if to_a:
                a.append(n)
                time_a, room_a = time_a + cost, room_a - length
            else:
                b.append(n)
                time_b, room_b = time_b + cost, room_b - length
        return (a, b) if min(room_a, room_b) >= 0 or self._swap(a, b, room_a, room_b) else None

    def _swap(self, a: list[int], b: list[int], room_a: int, room_b: int) -> bool:
        """Exchange two examples so that the side with negative room fits. Return whether that is possible."""
        from_a, from_b = (np.array([self.tokens[n] for n in own], np.int64) for own in (a, b))
        order = np.argsort(from_a, kind="stable")
        first, past = (np.searchsorted(from_a[order], from_b + moved) for moved in (-room_a, room_b + 1))
        if not len(possible := np.flatnonzero(first < past)):
            return False
        i, j = order[first[possible[-1]]], possible[-1]
        a[i], b[j] = b[j], a[i]
        return True

    def _time(self, examples: list[int], degree: int, *, traffic: bool = True) -> float:
        tokens = sum(map(self.tokens.__getitem__, examples)) if traffic else 0
        return self.costs.in_group(self._compute(examples), tokens, degree)

    def _compute(self, examples: list[int]) -> float:
        return sum(map(self.seconds.__getitem__, examples))

    def _room(self, ranks: int) -> int:
        return self.budget * ranks // self.dims.sp

    @property
    def _ranks(self) -> int:
        return self.dims.dp * self.dims.sp

    @cached_property
    def _by_cost(self) -> list[int]:
        return sorted(range(len(self.seconds)), key=self.seconds.__getitem__, reverse=True)

    @cached_property
    def _rank_by_cost(self) -> list[int]:
        return list(np.argsort(self._by_cost).tolist())

    @cached_property
    def _cheapest(self) -> float:
        """The lowest cost of a token in any example."""
        return min((cost / length for cost, length in zip(self.seconds, self.tokens, strict=True)), default=0.0)
