"""The families of tests/support/families.py under each parallel axis, against transformers and PEFT."""

import pytest

from tests.models.cases import RECOMPUTE, UNDIVIDED, expected
from tests.support import layouts, reference
from tests.support.families import SETTINGS, WITH_EXPERTS, checkpoint
from tests.support.jobs import documents
from tests.support.layouts import Case

# The lengths increase, because transformers' dynamic RoPE remembers the longest document that it has seen.
PACKS = [[{"input_ids": [3, 0, 1, 2, 96]}, *documents(1, 9, 14)], documents(23, seed=1)]
ULYSSES, RING = "parallel.attention=ulysses", "parallel.attention=ring"
LAYOUTS = {
    1: [[]],
    2: [["parallel.tp=2"], ["parallel.pp=2"], ["parallel.tp=2", UNDIVIDED, RECOMPUTE], ["parallel.zero=3", RECOMPUTE]],
    3: [["parallel.sp=3"], ["parallel.sp=3", ULYSSES], ["parallel.sp=3", RING, "train.recompute=keep_attention"]],
    4: [["parallel.tp=2", "parallel.sp=2", "train.mlp_tile=5"], ["parallel.sp=4", RING, "parallel.ring=2"]],
}
EXPERT_LAYOUTS = {
    2: [["parallel.ep=2"], ["parallel.ep=2", "parallel.zero=3"]],
    4: [["parallel.ep=2", "parallel.zero=3", RECOMPUTE], ["parallel.tp=2", "parallel.ep=2"]],
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapter_of(family):
    """PEFT's own all-linear adapter, with the stacked experts of the families for which PEFT leaves them out."""
    stacked = family in ("gpt_oss", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe")
    router = "router.weight" if family == "gpt_oss" else "gate.weight"
    options = {"target_parameters": ("experts.gate_up_proj", "experts.down_proj", router)} if stacked else {}
    return reference.adapter(checkpoint(family), **options)


@pytest.mark.parametrize("world", [1, *(pytest.param(world, marks=pytest.mark.sampled) for world in (2, 3, 4))])
def test_every_family_equals_transformers_and_with_lora_peft(ranks, world):
    """The sample has each family once for each number of ranks, and takes the layouts and LoRA in turn."""
    cases = []
    for row, family in enumerate(SETTINGS):
        options = LAYOUTS[world] + EXPERT_LAYOUTS.get(world, []) * (family in WITH_EXPERTS)
        turn = [(options[row % len(options)], world > 1 and (row + world) % 3 == 0)]
        for layout, lora in [(each, lora) for each in options for lora in (0, 1)] if layouts.EXHAUSTIVE else turn:
            cases.append(
                Case(checkpoint(family), [PACKS], (*layout, *([f"lora.path={adapter_of(family)}"] if lora else [])))
            )
    layouts.assert_all_equal(ranks, world, cases, expected)


@pytest.mark.sampled
def test_sinks_and_windows_go_through_every_attention_plan(ranks):
    cases = [Case(checkpoint("gpt_oss"), [PACKS], tuple(layout)) for layout in LAYOUTS[3]]
    cases.append(Case(checkpoint("gpt_oss"), [[documents(2)]], ("parallel.sp=3",)))
    layouts.assert_all_equal(ranks, 3, cases, expected)
