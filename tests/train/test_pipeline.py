"""Pipelines, sharded weights and the order of the axes, on models without experts."""

import pytest

from tests.models.cases import assert_tracks_adamw, expected
from tests.support import layouts, reference
from tests.support.jobs import documents, targets_at
from tests.support.layouts import Case

PACKS = [documents(*lengths, seed=seed) for seed, lengths in enumerate([(23, 1, 9), (2,), (14,), (5, 30), (8, 8)])]
PACKS[2] = [targets_at(PACKS[2][0], ())]


def folder(tied=True):
    return reference.checkpoint("qwen3", num_hidden_layers=5, vocab_size=97, tie_word_embeddings=tied)


def lora(*targets):
    return f"lora.path={reference.adapter(folder(), targets or 'all-linear')}"


def test_two_stages_equal_transformers(ranks):
    options = [
        (PACKS, []),
        (PACKS[:1], ["train.recompute=full", "train.offload=true"]),
        (PACKS[:2], ["parallel.pp_layers=[5,0]", "train.recompute=keep_attention", "train.offload=true"]),
        (PACKS[:2], [lora("layers.4.mlp.up_proj")]),
        (PACKS, ["parallel={pp_schedule: interleaved, pp_chunks: 2}"]),
        (PACKS[:1], ["parallel={pp_chunks: 3, pp_layers: [0, 2, 0, 1, 2, 0]}", "train.recompute=full"]),
        (PACKS, ["parallel.pp_schedule=zero-bubble"]),
        (PACKS[:3], ["parallel={pp_schedule: zero-bubble, pp_chunks: 2}", "train.recompute=full", lora()]),
    ]
    layouts.assert_all_equal(
        ranks, 2, [Case(folder(), [packs], ("parallel.pp=2", *o)) for packs, o in options], expected
    )


@pytest.mark.sampled
@pytest.mark.slow
def test_pipelines_on_four_ranks_equal_transformers(ranks):
    cases = [
        Case(folder(), [PACKS], ("parallel.pp=4",)),
        Case(folder(tied=False), [PACKS[:2]], ("parallel.pp=4", "parallel.pp_layers=[0,3,0,2]")),
        Case(folder(), [PACKS], ("parallel.pp=2", "parallel.zero=3", "parallel.order=[dp,sp,tp,pp]", lora())),
        Case(folder(), [PACKS[:3]], ("parallel.pp=2", "parallel.tp=2", "parallel.order=[tp,pp,dp,sp]")),
        Case(folder(), [PACKS[:3]], ("parallel.pp=2", "parallel.tp=2", "parallel.tp_sequence_parallel=false")),
        Case(folder(), [PACKS], ("parallel={pp: 4, pp_schedule: interleaved, pp_chunks: 2}",)),
        Case(folder(), [PACKS], ("parallel={pp: 2, zero: 3, pp_schedule: zero-bubble}", "train.mlp_tile=4")),
        Case(folder(), [PACKS], ("parallel={pp: 2, tp: 2, pp_schedule: zero-bubble}",)),
    ]
    layouts.assert_all_equal(ranks, 4, cases, expected)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, [["parallel.zero=2"], ["parallel.zero=3", "parallel.sp=2"], ["parallel.pp=2"], ["optim.offload=true"]]),
        pytest.param(
            4,
            [
                ["parallel.zero=3", "parallel.zero_group=2", "train.recompute=full"],
                ["parallel.zero=2", "parallel.pp=2"],
                ["parallel.zero=1", "parallel.zero_group=2", "parallel.sp=2", "parallel.order=[sp,dp,tp,pp]"],
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_three_steps_track_adamw_with_shards_replicas_and_a_tie_across_stages(ranks, world, options):
    small = reference.checkpoint("qwen3", vocab_size=97, tie_word_embeddings=True)
    assert_tracks_adamw(ranks, world, small, [PACKS[:3], PACKS[3:], PACKS[:1]], options)
