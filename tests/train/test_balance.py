"""`parallel.balance`: the assignment as a pure function, and its result on real ranks."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.long_tail import balancer_of, steps_of
from tests.models.cases import expected, folder_of
from tests.support import layouts, reference
from tests.support.experts import deepseek, with_balance_loss
from tests.support.jobs import documents
from xsp.layout.dims import AXES, SP, ParallelDims
from xsp.train.balance.balancer import StepDocuments


def attention_and_linear(lengths):
    """Qwen3-8B's FLOPs, from its sizes."""
    lengths = np.asarray(lengths, float)
    return float((6 * 7.568e9 * lengths + 7 * 36 * 32 * 128 * lengths**2).sum())


@pytest.mark.parametrize(("dp", "packs"), [(8, 8), (8, 32), (7, 7), (10, 10), (12, 12), (16, 16), (32, 32), (20, 40)])
@pytest.mark.parametrize(("median", "sigma"), [(2048, 1.5), (1024, 2.0), (8192, 1.2)])
def test_long_tailed_steps_are_balanced_within_a_tenth(median, sigma, dp, packs):
    totals = {}
    for setting in ("auto", "none"):
        balancer, slowest, even = balancer_of(dp=dp, balance=setting), 0.0, 0.0
        for step in steps_of(median, sigma, packs, documents=5000, dp=dp):
            even += attention_and_linear(step.lengths) / (8 * dp)
            for shares in balancer.rounds(step):
                slowest += max(attention_and_linear(step.lengths[own.examples]) / own.degree for own in shares)
        totals[setting] = slowest / even
    assert totals["auto"] <= 1.1
    assert totals["none"] > 1.5


@given(
    st.sampled_from([1, 2, 3, 4, 6, 20]),
    st.sampled_from([1, 2, 3, 4]),
    st.sampled_from([{}, {"pp": 2}, {"zero": 1}, {"ring": 1}]),
    st.integers(1, 3),
    st.randoms(use_true_random=False),
)
@settings(deadline=None, max_examples=60)
def test_each_document_runs_once_within_the_budget_and_no_slower(dp, sp, options, rounds, random):
    balancer, budget = balancer_of(dp=dp, sp=sp, **options), 100_000
    cuts = [sorted(random.sample(range(budget + 1), random.choice([1, 2, 2, 9]))) for _ in range(dp * rounds)]
    lengths = np.array([stop - start for own in cuts for start, stop in pairwise(own)], np.int64)
    counts = np.reshape([len(own) - 1 for own in cuts], (rounds, dp)).tolist()
    step = StepDocuments(lengths, lengths * 0.5, counts, budget, None)
    found, work = balancer.rounds(step), balancer.work(step)
    assert len(found) == rounds
    assert sorted(n for shares in found for share in shares for n in share.examples) == list(range(len(lengths)))
    for shares in found:
        assert [n for first, degree, _ in shares for n in range(first, first + degree)] == list(range(dp * sp))
        assert all(first % degree == 0 and lengths[own].sum() * sp <= budget * degree for first, degree, own in shares)
    assert work.duration(found) <= work.duration(balancer_of(dp=dp, sp=sp, **options, balance="none").rounds(step))


def test_a_long_document_gets_a_wider_group_short_ones_narrower_groups_and_equal_packs_stay():
    lengths = np.array([100_000, *[2000] * 100])
    step = StepDocuments(lengths, lengths * 1.0, [[1, 50], [50, 0]], 100_000, None)
    balancer = balancer_of(dp=2, sp=2)
    degrees = {n: share.degree for shares in balancer.rounds(step) for share in shares for n in share.examples}
    assert (degrees[0], min(degrees.values())) == (4, 1)
    equal = replace(step, lengths=lengths[1:], targets=step.targets[1:], counts=[[50, 50]])
    assert balancer.rounds(equal) == balancer_of(dp=2, sp=2, balance="none").rounds(equal)


@given(st.permutations(AXES), st.sampled_from([1, 2, 4, 12]))
def test_regrouping_changes_only_the_sp_groups(order, degree):
    dims = ParallelDims(dp=3, sp=4, tp=2, pp=2, ep=2, order=tuple(order))
    view = dims.with_sp(degree)
    assert dims.with_sp(4).groups(SP) == dims.groups(SP)
    for ranks in view.groups(SP):
        assert [view.index("sp", rank) for rank in ranks] == list(range(degree))
        assert len({tuple(view.index(axis, rank) for axis in ("dp", "tp", "pp")) for rank in ranks}) == 1
        assert all(view.index(axis, rank) == dims.index(axis, rank) for rank in ranks for axis in ("tp", "pp", "ep"))


PACKS = [documents(*lengths, seed=seed) for seed, lengths in enumerate([(60,), (3, 2, 5), (4, 9, 6, 1, 8), (7,)])]


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, [[], ["parallel.zero=3", "train.recompute=full"]]),
        pytest.param(
            4,
            [["parallel.sp=2"], ["parallel={sp: 2, order: [sp, tp, dp, pp]}"], ["parallel.tp=2"], ["parallel.pp=2"]],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_regrouped_documents_have_the_gradients_of_transformers(ranks, world, options):
    folders = [reference.checkpoint(), folder_of("qwen3_5_text")]
    cases = [layouts.Case(folder, [PACKS], ("parallel.balance=auto", *own)) for own in options for folder in folders]
    for outcome in layouts.assert_all_equal(ranks, world, cases, expected):
        assert outcome.regrouped


def test_so_do_experts_with_a_balance_loss(ranks):
    case = layouts.Case(deepseek(), [PACKS], ("parallel.balance=auto", "parallel.ep=2", "moe.balance_loss=0.3"))
    (outcome,) = layouts.assert_all_equal(ranks, 2, [case], lambda case: with_balance_loss(case, weight=0.3))
    assert outcome.regrouped
