"""What `xsp plan` says about balance, pipeline schedules and offloading."""

import json

import pytest

from tests.support.pages import CHECKOUT
from tests.support.published import LLAMA_3_1_8B
from xsp.config.load import load
from xsp.layout.dims import ParallelDims
from xsp.run.trainable import TrainableModel

UNEVEN = (2048, *[32] * 64), "data.seq_len=2048", "parallel.dp=2", "model.overrides.max_position_embeddings=4096"


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_1_8B))
    return f"model.path={tmp_path}"


def test_the_imbalance_is_reported_with_and_without_balancing(job, plan):
    report, plain = (plan(*job("llama", *UNEVEN), f"parallel.balance={setting}") for setting in ("auto", "none"))
    assert report["balance"] == plain["balance"]
    assert report["imbalance"] == report["balance"]["auto"]["imbalance"] == pytest.approx(1)
    assert plain["imbalance"] == report["balance"]["none"]["imbalance"] > 1.4
    assert (report["split"]["ranks"], plain["split"]["ranks"]) == ([0, 1], [0])
    assert report["estimated_seconds"] < plain["estimated_seconds"]
    assert "sizes of sp groups" in plan(*job("llama", *UNEVEN), text=True)


@pytest.mark.parametrize(
    ("length", "chunks", "counts"),
    [("4k", 1, [8, 9, 9, 6]), ("1M", 1, [8, 8, 8, 8]), ("4k", 2, [4, 5, 5, 4, 4, 4, 4, 2])],
)
def test_the_last_stage_gets_fewer_layers_if_the_loss_is_costly(llama, length, chunks, counts):
    """The LM head has the FLOPs of 2.2 layers at 4k, and of 0.1 layers at 1M."""
    model = TrainableModel.of(load([llama, "data.path=unused", f"data.seq_len={length}"])).model
    found = model.chunks(ParallelDims(pp=4, pp_chunks=chunks))
    assert [sum(block in model.layers for block in chunk) for chunk in found] == counts


@pytest.mark.long
def test_one_a100_holds_llama_8b_with_500k_tokens(llama, plan):
    saving = "train={recompute: full, offload: true, mlp_tile: 8k}", "optim.offload=true"
    report = plan(llama, "data.seq_len=500k", *saving, "--target", "a100")
    assert report["memory_estimate"]["total"] < 80e9
    inputs = 32 * 512_000 * 4096 * 2
    assert report["host_memory"] == pytest.approx(inputs + 12 * report["parameters"], rel=0.02)


def test_the_host_holds_the_optimizer_state_and_the_copy_of_an_async_save(job, plan):
    arguments = *job("llama", (), "data.seq_len=8", "train.dtype=float32"), "--target", "a100"
    plain, saving, offloading = (
        plan(*arguments, *more) for more in ([], ["output.async_save=true"], ["optim.offload=true"])
    )
    count = plain["parameters"]
    assert [each["host_memory"] for each in (plain, saving, offloading)] == [0, 12 * count, 16 * count]
    assert [each["memory"]["stages"][0]["kinds"]["optimizer"] for each in (plain, offloading)] == [12 * count, 0]


@pytest.mark.long
def test_interleaving_fills_the_pipeline_of_the_mindformers_example(plan):
    interleaved = "train.micro_batch=1", "parallel={pp_schedule: interleaved, pp_chunks: 5}"
    assert (
        plan(str(CHECKOUT / "examples/deepseek-v3-mindformers.yaml"), *interleaved, "--target", "910b")["bubble"] < 0.15
    )
