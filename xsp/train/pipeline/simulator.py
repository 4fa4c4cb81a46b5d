"""The pipeline simulator. It gives a schedule's time, bubble and saved activations, and places its transfers."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from xsp.errors import XspError
from xsp.train.pipeline.schedules import Kind, Pass, Schedule


class SendRecv(NamedTuple):
    """One call that sends the result of a pass to the stage `peer`, or receives the input of a pass, or does both."""

    peer: int
    send: Pass | None = None
    receive: Pass | None = None


Action = Pass | SendRecv
Timeline = Mapping[Pass, tuple[float, float]]
"""The start and the end of each pass."""


def simulate(schedule: Schedule, seconds: Callable[[Pass], float] | None = None, transfer: float = 0.0) -> Timeline:
    """Run each pass as early as its stage and its input allow. A result takes `transfer` seconds to another stage.

    By default, the three kinds of pass take 1 each, and a backward pass that includes the weight gradients takes 2.
    """
    seconds = seconds or (lambda work: 1 + (work.kind is Kind.BACKWARD and not schedule.splits_backward))
    queues = [deque(schedule.passes(stage)) for stage in range(schedule.stages)]
    times: dict[Pass, tuple[float, float]] = {}
    clocks = [0.0] * schedule.stages
    while any(queues):
        before = len(times)
        for stage, queue in enumerate(queues):
            while queue and ((source := schedule.source(queue[0])) is None or source in times):
                work = queue.popleft()
                ready = times[source][1] + transfer * (source.chunk != work.chunk) if source else 0.0
                start = max(clocks[stage], ready)
                clocks[stage] = start + seconds(work)
                times[work] = start, clocks[stage]
        if len(times) == before:
            raise XspError(f"The pipeline would deadlock at {[queue[0] for queue in queues if queue]}.")
    return times


def duration(timeline: Timeline) -> float:
    return max(end for _, end in timeline.values())


def bubble(schedule: Schedule) -> float:
    """Return the fraction of a step during which a stage is idle, if all virtual stages take equally long."""
    total = duration(simulate(schedule))
    return (total - 3 * schedule.batches * schedule.chunks) / total


@lru_cache(maxsize=16)
def actions(schedule: Schedule) -> list[list[Action]]:
    """Return each stage's passes with the transfers between them.

    All stages follow the order of one simulation, in which a transfer takes place as soon as its data exists. The lists
    therefore cannot deadlock, however long the passes really take, and even if every transfer blocks.
    """
    times, stages = simulate(schedule), schedule.stages
    events: list[dict[tuple[float, ...], Action]] = [{} for _ in range(stages)]
    for work, (start, _) in times.items():
        receiver = work.chunk % stages
        events[receiver][start, 1] = work
        if (source := schedule.source(work)) and (sender := source.chunk % stages) != receiver:
            key = times[source][1], 0, min(sender, receiver), max(sender, receiver)
            events[sender][key] = _transfer(events[sender].get(key), receiver)._replace(send=source)
            events[receiver][key] = _transfer(events[receiver].get(key), sender)._replace(receive=work)
    return [[own[key] for key in sorted(own)] for own in events]


def _transfer(opposite: Action | None, peer: int) -> SendRecv:
    """Join a transfer in the opposite direction, if there is one at the same time, so that both share the link."""
    return opposite if isinstance(opposite, SendRecv) else SendRecv(peer)


def in_flight(schedule: Schedule, stage: int) -> Iterator[tuple[Pass, Mapping[Kind, Counter[int]]]]:
    """Yield a stage's passes. With each, count by virtual stage the micro-batches that wait for each kind of pass."""
    waiting: dict[Kind, Counter[int]] = defaultdict(Counter)
    for work in schedule.passes(stage):
        waiting[work.kind][work.chunk] -= work.kind is not Kind.FORWARD
        yield work, waiting
        waiting[Kind.BACKWARD][work.chunk] += work.kind is Kind.FORWARD
        waiting[Kind.WEIGHTS][work.chunk] += work.kind is Kind.BACKWARD and schedule.splits_backward


@lru_cache(maxsize=64)
def batches_until_peak(schedule: Schedule) -> int:
    """Return how many micro-batches it takes to reach the peak memory: a full pipeline, and the gradient buffers."""

    def peaks(batches: int) -> list[int]:
        shorter = schedule._replace(batches=batches)
        return [
            max(sum(map(Counter.total, waiting.values())) for _, waiting in in_flight(shorter, stage))
            for stage in {0, schedule.stages - 1}
        ]

    full = peaks(schedule.batches)
    return next((n for n in range(schedule.stages + 2, schedule.batches) if peaks(n) == full), schedule.batches)
