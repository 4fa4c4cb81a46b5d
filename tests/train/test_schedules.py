from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xsp.errors import XspError
from xsp.train.pipeline.schedules import Kind, Pass, Schedule
from xsp.train.pipeline.simulator import SendRecv, actions, batches_until_peak, bubble, duration, in_flight, simulate

SCHEDULES = st.builds(Schedule, st.integers(1, 16), st.integers(1, 40), st.integers(1, 5), st.booleans(), st.booleans())


def run_blocking(schedule, queues):
    """Run with transfers that block until both stages are at them. Return the passes, which must have their inputs."""
    done, moved, last = [], True, [None] * len(queues)
    known = [set() for _ in queues]
    while moved:
        moved = False
        for stage, queue in enumerate(queues):
            while queue and isinstance(queue[0], Pass):
                assert schedule.source(queue[0]) in {None} | known[stage]
                last[stage], moved = queue.popleft(), True
                known[stage].add(last[stage])
                done.append(last[stage])
            if queue and (other := queues[peer := queue[0].peer]) and isinstance(other[0], SendRecv):
                ours, theirs = queue[0], other[0]
                needed = [each.receive and schedule.source(each.receive) for each in (theirs, ours)]
                if theirs.peer == stage and needed == [ours.send, theirs.send]:
                    assert ours.send in (None, last[stage])
                    assert theirs.send in (None, last[peer])
                    known[stage].add(other.popleft().send)
                    known[peer].add(queue.popleft().send)
                    moved = True
    return done


@given(SCHEDULES)
@settings(deadline=None, max_examples=200)
def test_no_schedule_deadlocks_even_if_transfers_block_and_each_pass_runs_once_in_the_order_of_the_batches(schedule):
    queues = list(map(deque, actions(schedule)))
    done = run_blocking(schedule, queues)
    assert not any(queues)
    for kind in list(Kind)[: 1 if schedule.forward_only else 2 + schedule.splits_backward]:
        for chunk in range(schedule.stages * schedule.chunks):
            assert [work.batch for work in done if work[::2] == (kind, chunk)] == list(range(schedule.batches))


def test_both_simulations_find_a_deadlock():
    queues = list(map(deque, actions(schedule := Schedule(2, 3))))
    both = next(action for action in queues[0] if isinstance(action, SendRecv) and None not in action)
    queues[0][queues[0].index(both)] = both._replace(receive=None)
    run_blocking(schedule, queues)
    assert all(queues)

    class Backwards(Schedule):
        def passes(self, stage):
            return reversed(list(super().passes(stage)))

    with pytest.raises(XspError, match="would deadlock"):
        simulate(Backwards(2, 3))


@given(st.integers(1, 16), st.integers(0, 30), st.integers(1, 5))
@settings(deadline=None)
def test_the_bubble_is_megatrons_also_if_pp_does_not_divide_the_micro_batches(stages, more, chunks):
    batches = stages + more
    assert bubble(Schedule(stages, batches, chunks)) == pytest.approx((stages - 1) / (batches * chunks + stages - 1))


def test_zero_bubble_has_a_third_of_the_idle_time():
    ours, plain = (duration(simulate(Schedule(4, 8, splits_backward=splits))) - 3 * 8 for splits in (True, False))
    assert (ours, plain) == (3, 9)


def peak(schedule, stage):
    return max(sum(map(Counter.total, waiting.values())) + 1 for _, waiting in in_flight(schedule, stage))


@given(st.integers(1, 16), st.integers(1, 40), st.data())
@settings(deadline=None)
def test_1f1b_and_zero_bubble_hold_no_more_micro_batches_than_there_are_stages(stages, batches, data):
    stage = data.draw(st.integers(0, stages - 1))
    assert peak(Schedule(stages, batches), stage) == min(stages - stage, batches)
    assert peak(Schedule(stages, batches, splits_backward=True), stage) == min(stages, batches)


@given(SCHEDULES)
@settings(deadline=None)
def test_the_first_micro_batches_reach_the_peak_on_every_stage(schedule):
    short = schedule._replace(batches=batches_until_peak(schedule))
    assert all(peak(short, stage) == peak(schedule, stage) for stage in range(schedule.stages))
