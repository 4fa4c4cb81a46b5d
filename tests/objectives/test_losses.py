"""Every objective against TRL, under each parallel axis."""

import numpy as np
import pytest

import xsp
from tests.objectives import cases, trl_reference
from tests.support import jobs, layouts
from tests.support.equal import assert_equal
from xsp.layout.dims import ParallelDims, RankCoord

UNDIVIDED = "parallel.tp_sequence_parallel=false"
LAYOUTS = {
    1: [[], ["train.recompute=full"]],
    2: [
        ["parallel.tp=2"],
        ["parallel.tp=2", UNDIVIDED],
        ["parallel.pp=2"],
        ["parallel.zero=3"],
        ["parallel.balance=none"],
        ["parallel={pp: 2, pp_chunks: 2, pp_schedule: zero-bubble}"],
    ],
    3: [["parallel.sp=3"], ["parallel.sp=3", "parallel.attention=ulysses"]],
    4: [["parallel.sp=2", "parallel.tp=2"], ["parallel.pp=2", "parallel.zero=3"], ["parallel.zero=2"]],
}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("world", [1, *(pytest.param(world, marks=pytest.mark.sampled) for world in (2, 3, 4))])
def test_the_loss_the_metrics_and_every_gradient_equal_trls(ranks, world):
    """The sample takes the layouts of 4 ranks, and LoRA, in turn."""
    drawn = [
        (name, layout, lora)
        for row, name in enumerate(cases.VARIANTS)
        for column, layout in enumerate(LAYOUTS[world])
        for lora in (False, True)
        if layouts.EXHAUSTIVE or (lora == (row + column) % 2 and (world < 4 or row % 3 == column))
    ]
    work = [(name, trl_reference.config_of(name, lora), layout) for name, layout, lora in drawn]
    found = ranks(cases.first_steps, work, dp=world, timeout=120 + 10 * len(work))
    for (name, layout, lora), *outcomes in zip(drawn, *found, strict=True):
        metrics, (expected, logged) = outcomes[0][0], trl_reference.expected(name, lora)
        grads = layouts.whole([grads for _, grads in outcomes], layout)
        try:
            assert all(other == metrics for other, _ in outcomes)
            assert_equal(jobs.Result(metrics["loss"], metrics["grad_norm"], grads), expected)
            assert {key: metrics[key] for key in logged} == pytest.approx(logged, rel=1e-4, abs=1e-5)
        except AssertionError as error:
            raise AssertionError(f"{name} {layout} {lora=}: {error}") from None


def test_one_pair_lies_on_one_rank_and_another_spans_all():
    pack = xsp.pack(
        {"input_ids": p["prompt_ids"] + p[side]} for p in cases.PAIRS[:2] for side in ("chosen_ids", "rejected_ids")
    )
    meshes = [RankCoord(ParallelDims(sp=3), rank) for rank in range(3)]
    assert [np.unique(pack.shard(mesh).documents // 2).tolist() for mesh in meshes] == [[0, 1], [1], [1]]
