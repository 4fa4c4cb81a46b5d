"""Train a model under many layouts in one pool job, and reassemble the ranks' shards."""

import os
from collections import Counter
from typing import NamedTuple

import numpy as np

import xsp
from tests.support import jobs
from tests.support.equal import assert_close, assert_equal
from xsp.comm.mesh import Mesh
from xsp.config.load import load
from xsp.run.job import dims_of

EXHAUSTIVE = bool(os.environ.get("XSP_TEST_EXHAUSTIVE"))
"""Set by `make test-layouts`, which runs all combinations where `make test` runs a sample."""


class Case(NamedTuple):
    """A model's folder, the steps to take, and settings such as `parallel.tp=2`. dp takes the ranks that are left.

    A step is a list of packs, each a list of documents. The dp ranks take them in turn, unless the settings have
    `parallel.balance=auto`.
    """

    folder: object
    steps: list
    settings: tuple = ()
    rate: float = 1e-2


class Outcome(NamedTuple):
    first: jobs.Result
    """The first step's loss and gradients."""
    results: list
    """Each step's loss and gradient norm."""
    weights: dict
    """After the last step. A case of one step makes no update, and has neither these nor an export."""
    exported: dict
    regrouped: bool
    """Whether a micro-batch had an sp group of another size than `parallel.sp`."""


def run(ranks, world, cases):
    """Return each case's outcome, and assert that all replicas of a value are identical."""
    found = ranks(_outcomes, cases, dp=world, timeout=120 + 10 * len(cases))
    return [_united(outcomes, case) for case, *outcomes in zip(cases, *found, strict=True)]


def assert_all_equal(ranks, world, cases, expected):
    """`expected(case)` is the reference's result for the case's first step."""
    outcomes = run(ranks, world, cases)
    for case, outcome in zip(cases, outcomes, strict=True):
        try:
            assert_equal(outcome.first, expected(case))
        except AssertionError as error:
            raise AssertionError(f"{case.folder} {case.settings}: {error}") from None
    return outcomes


def dims_for(world, settings):
    return dims_of(load(["model.path=unused", "data.path=unused", *settings]).parallel, world)


def reconnected(mesh, dims, made):
    """Return the same ranks in another device mesh. `made` caches their process groups between calls."""
    return Mesh.connect(mesh.backend, dims, mesh.transport and _Reusing(mesh.transport, made))


class _Reusing:
    """A transport that gives each case the communicators of earlier ones, since making them is slow."""

    def __init__(self, transport, made):
        self._transport, self._made, self._taken = transport, made, Counter()

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def connect(self, groups):
        self._taken[tuple(groups)] += 1
        key = tuple(groups), self._taken[tuple(groups)]
        if key not in self._made:
            self._made[key] = self._transport.connect(groups)
        return self._made[key]


def _outcomes(mesh, cases):
    made = {}
    return [_outcome(reconnected(mesh, dims_for(mesh.dims.world, case.settings), made), case) for case in cases]


def _outcome(mesh, case):
    trainer, results, first, dp = jobs.trainer_of(mesh, case.folder, case.settings), [], None, mesh.dims.dp
    regrouped = False
    for step in case.steps:
        packs = [*step, *[[]] * (-len(step) % dp)]
        own, targets = jobs.micro_batches(mesh, [packs[index::dp] for index in range(dp)])
        if "parallel.balance=auto" in case.settings:
            own = jobs.balanced(trainer, [list(map(xsp.pack, packs[n : n + dp])) for n in range(0, len(packs), dp)])
            regrouped |= any(pack.sp != mesh.dims.sp for pack in own)
        result = trainer.forward_backward(own, targets)
        first = first or jobs.Result(*result, jobs.as_stored(mesh, trainer.gradients()))
        results.append(tuple(result))
        if len(case.steps) == 1:
            return Outcome(first, results, {}, {}, regrouped)
        trainer.update(result, case.rate)
    return Outcome(first, results, jobs.as_stored(mesh, trainer.masters()), dict(trainer.export()), regrouped)


def _united(outcomes, case):
    lead = outcomes[0]
    assert all(outcome.results == lead.results for outcome in outcomes), case.settings
    weights = whole([outcome.weights for outcome in outcomes], case.settings)
    rounded = {name: weights[name].astype(lead.exported[name].dtype) for name in weights}
    assert_close({name: lead.exported[name] for name in weights}, rounded, 0)
    grads = whole([outcome.first.grads for outcome in outcomes], case.settings)
    return lead._replace(
        first=lead.first._replace(grads=grads), weights=weights, regrouped=any(each.regrouped for each in outcomes)
    )


def whole(ranks, settings):
    joined = {}
    for tensors in ranks:
        for name, part in tensors.items():
            known = joined.setdefault(name, part)
            both = ~np.isnan(known) & ~np.isnan(part)
            assert (known[both] == part[both]).all(), f"copies of {name} differ under {settings}"
            joined[name] = np.where(np.isnan(known), part, known)
    assert not [name for name, values in joined.items() if np.isnan(values).any()], settings
    return joined
