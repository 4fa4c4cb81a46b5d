"""Jobs with random layouts, families and options. Each equals the reference or is rejected before it starts.

XSP_TEST_DRAWS names the seeds, as in `0:200` or `17:18`. Odd ones run on the second backend.
"""

import os
import random
from functools import partial

import pytest

from tests.conftest import BACKENDS
from tests.models.cases import FAMILIES, checked, expected, folder_of
from tests.support import layouts, reference
from tests.support.experts import deepseek, qwen3_moe, with_balance_loss
from tests.support.jobs import documents, targets_at
from xsp.errors import InputError
from xsp.layout.dims import AXES

SEEDS = range(*map(int, os.environ.get("XSP_TEST_DRAWS", "0:8").split(":")))
EXPERTS = [lambda: deepseek(num_hidden_layers=4), lambda: qwen3_moe(num_hidden_layers=3, tie_word_embeddings=True)]


def draw(seed):
    """Mostly jobs that can work, and now and then a degree that was not looked at."""
    chance = random.Random(seed)
    pick, has_experts = chance.choice, chance.random() < 0.5
    folder = pick(EXPERTS)() if has_experts else folder_of(pick(list(FAMILIES)))
    degrees, world = dict.fromkeys(AXES, 1), pick([1, 2, 3, 4, 4, 6, 6, 8, 8, 8])
    for factor in {1: [], 4: [2, 2], 6: [2, 3], 8: [2, 2, 2]}.get(world, [world]):
        degrees[pick(AXES if factor == 2 else ["dp", "sp", "dp", "sp", "pp", "tp"])] *= factor

    def part_of(ranks):
        return pick([n for n in range(1, ranks + 1) if ranks % n == 0] if chance.random() < 0.95 else [2, 3])

    data, recompute = degrees["dp"] * degrees["sp"], pick(["none", "full", "keep_attention"])
    options = {f"parallel.{axis}": degree for axis, degree in degrees.items()} | {
        "parallel.ep": part_of(data if has_experts else 1),
        "parallel.order": f"[{','.join(chance.sample(AXES, 4))}]",
        "parallel.attention": pick(["auto", "ulysses", "ring"]),
        "parallel.ring": pick(["auto", "auto", part_of(degrees["sp"])]),
        "parallel.tp_sequence_parallel": pick(["true", "false"]),
        "parallel.zero": (zero := pick(range(4))),
        "parallel.zero_group": pick(["auto", part_of(data) if zero else "auto"]),
        "train.recompute": recompute,
        "train.offload": pick(["false", "false" if recompute == "none" else "true"]),
        "train.mlp_tile": pick([0, 0, 3, 16]),
    }
    schedule, chunks = pick(
        [("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zero-bubble", 1), ("zero-bubble", 2)]
    )
    options |= {"parallel.pp_schedule": schedule, "parallel.pp_chunks": chunks}
    options |= {"parallel.balance": pick(["auto", "auto", "none"]), "optim.offload": pick(["true", "false"])}
    if degrees["pp"] > 1 and chance.random() < 0.4:
        count = degrees["pp"] * pick([1, chunks])
        stages = [chance.randrange(count) for _ in range(len(checked(folder).layers))]
        options["parallel.pp_layers"] = [stages.count(stage) for stage in range(count)]
    if chance.random() < 0.35:
        options["lora.path"] = reference.adapter(
            folder, ("o_proj", "lm_head")[: pick([1, 2])] if has_experts else "all-linear"
        )

    def pack():
        drawn = documents(*chance.choices([1, 2, 5, 11, 30], k=pick([0, 1, 1, 2, 3])), seed=chance.randrange(99))
        return [pick([d, d, targets_at(d, ()), targets_at(d, range(4, 9))]) for d in drawn]

    if has_experts and "lora.path" not in options:
        options["moe.balance_loss"] = pick([0, 0.3])
    packs = [documents(chance.randint(6, 40), seed=seed), *(pack() for _ in range(chance.randrange(7)))]
    chance.shuffle(packs)
    return (
        world,
        options,
        layouts.Case(folder, [packs] * pick([1, 2]), tuple(f"{key}={value}" for key, value in options.items())),
    )


def can_work(options, folder):
    """By the manual's rules. Every model here has 4 query heads and 2 or 4 KV heads, and 8 experts if any."""
    dp, sp, tp, pp, ep, ring, group = (
        options[f"parallel.{key}"] for key in ("dp", "sp", "tp", "pp", "ep", "ring", "zero_group")
    )
    return (
        tp in (1, 2, 4)
        and (pp <= len(checked(folder).layers) or "parallel.pp_layers" in options)
        and dp * sp % ep == 0
        and (8 if folder in [make() for make in EXPERTS] else 1) % ep == 0
        and (ring == "auto" or sp % ring == 0)
        and (group in ("auto", 1) or (dp * sp % group == 0 and options["parallel.zero"] > 0))
    )


def error_of(case):
    try:
        checked(case.folder, *case.settings)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_job_is_equal_or_rejected_up_front(pool, seed, record_property):
    world, options, case = draw(seed)
    error = error_of(case)
    assert bool(error) != can_work(options, case.folder), error
    if error:
        record_property("rejected", error)
        assert "can be" in error
        return
    weight, ranks = options.get("moe.balance_loss"), partial(pool.run, backend=BACKENDS[seed % len(BACKENDS)])
    # A second step checks that replicas stay identical through an update, and that the export is their weights.
    reference_of = partial(with_balance_loss, weight=weight) if weight else expected
    record_property("regrouped", layouts.assert_all_equal(ranks, world, [case], reference_of)[0].regrouped)
