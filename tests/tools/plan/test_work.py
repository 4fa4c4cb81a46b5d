"""The dry run's counts of FLOPs, bytes and launches, and the upper bounds on them for GPUs and NPUs."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import xsp
from tests.support import jobs
from tests.support.dryruns import small
from xsp.api.backend import Usage, Work
from xsp.config.load import load
from xsp.layout.dims import ParallelDims
from xsp.layout.hardware import A100
from xsp.nn.logits import target_tiles
from xsp.nn.lora.injection import LoraSpec, apply_lora
from xsp.tools.dryrun import DryRun, meta_backend
from xsp.tools.plan import time_model, usage
from xsp_torch import meter

ACCELERATORS = {"torch-cuda": "a100", "torch-npu": "910b", "mindspore-ascend": "910b"}
MODELS = Path(__file__).parents[3] / "examples/models"
JOBS = {
    "Qwen3-1.7B": ("qwen3-1.7b", ["data.seq_len=16384"], 190, 290),
    "Qwen3-1.7B, LoRA": ("qwen3-1.7b", ["data.seq_len=16384", "lora.rank=16"], 125, 290),
    "Qwen3-8B, Ulysses": ("qwen3-8b", ["data.seq_len=32768", "parallel={sp: 8, attention: ulysses}"], 220, 247),
    "Qwen3.5-4B": ("qwen3.5-4b", ["data.seq_len=16384", "lora.rank=16", "train.recompute=full"], 600, 1677),
}
"""Each job's model, settings, and upper bounds on `other_bytes` in GB for an A100 and a 910B.

The first two jobs miss their goals on a 910B, of 246 and 224. Those two bounds only keep them from growing.
"""


def test_operators_count_as_by_hand():
    x, weight = torch.empty(8, 16, device="meta", dtype=torch.bfloat16), torch.empty(4, 16, device="meta")
    index = torch.empty(3, dtype=torch.int64, device="meta")
    with meter.Meter(counted := Usage()):
        wide = x.float()
        (wide * weight[0]).view(4, 32).t()
        wide @ weight.t()
        wide.index_select(0, index)
        meter.count_launch(x, x, wide)
    cast, product, gather, launch = 256 + 512, 512 + 64 + 512, 24 + 2 * 192, 2 * 256 + 512
    assert counted.work == Work(2 * 8 * 16 * 4, other_bytes=cast + product + gather + launch, launches=5)


def step_of(model, backend, *settings):
    """Return the dry run of one of two ranks, and a function that runs its step."""
    config = load(["model.path=unused", "data.path=unused", *settings])
    ep = 2 if any(parameter.experts for parameter in model.parameters.values()) else 1
    rank = DryRun.of(meta_backend(like=backend), ParallelDims(sp=2, ep=ep), 0)
    return rank, lambda: rank.run(model, config, "bfloat16", [xsp.pack(jobs.documents(40, 24))]).phases


@pytest.mark.parametrize("backend", ACCELERATORS)
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("qwen3", "train.mlp_tile=8"),
        ("qwen3_5_text", "train.mlp_tile=0"),
        ("qwen3_moe", "moe.balance_loss=0.01"),
        ("deepseek_v3", "moe.bias_rate=0.001"),
    ],
)
def test_the_host_waits_only_for_the_counts_of_experts(backend, family, setting):
    """The count covers a block's forward pass, recomputation and backward pass."""
    model, waits = small(family), Counter()
    for phase in step_of(model, backend, setting, "train.recompute=full")[1]():
        waits[phase.place.split(" (")[0]] += phase.work.host_syncs
    expected = [int(any(parameter.experts for parameter in block.parameters)) for block in model.blocks]
    assert [waits[block.name] for block in model.blocks] == expected
    assert any(expected) == setting.startswith("moe")


@pytest.mark.parametrize(
    ("family", "lora", "matmuls", "grouped"),
    [("qwen3", None, 4, 0), ("qwen3", LoraSpec(4, 8), 4 * 3, 0), ("qwen3_moe", None, 3, 2 * 2)],
)
def test_qkv_and_gate_up_are_one_matmul_each(monkeypatch, family, lora, matmuls, grouped):
    """LoRA adds one matmul per factor, and an MoE router adds one. With ep, the experts are in two chunks."""
    model = apply_lora(small(family), lora) if lora else small(family)
    (rank, run), counts, add_work = step_of(model, "torch-cuda"), Counter(), meter._add_work
    kernels, place = rank.mesh.kernels, f"{model.blocks[-2].name} (forward)"
    grouped_matmul = kernels.grouped_matmul

    def counting(work, name, *others):
        counts[rank.mesh.recorder.place, "plain"] += name in meter._MATMULS
        add_work(work, name, *others)

    def counting_grouped(*given):
        counts[rank.mesh.recorder.place, "grouped"] += 1
        return grouped_matmul(*given)

    monkeypatch.setattr(meter, "_add_work", counting)
    monkeypatch.setattr(kernels, "grouped_matmul", counting_grouped)
    run()
    assert (counts[place, "plain"], counts[place, "grouped"]) == (matmuls, grouped)


@pytest.mark.parametrize(("backend", "dtype", "rows"), [("torch-npu", "bfloat16", 4096), ("torch-npu", "float32", 128)])
def test_only_a_fused_loss_gets_large_tiles(backend, dtype, rows):
    mesh = DryRun.of(meta_backend(like=backend), ParallelDims(), 0).mesh
    tiles = target_tiles(mesh.ops.zeros([5000, 64], dtype), 100, xsp.pack(jobs.documents(5000)).shard(mesh))
    assert len(tiles[0]) == rows


def test_micro_batches_that_are_left_out_count_like_those_that_ran(job, plan, monkeypatch):
    arguments = job("llama", (), "data.seq_len=8", "parallel.dp=2", "train={global_batch: 12, dtype: bfloat16}")
    whole = plan(*arguments)["work"]
    monkeypatch.setattr(usage, "_MAX_BLOCK_PASSES", 0)
    assert plan(*arguments)["work"] == whole
    assert list(whole) == ["matmul_flops", "attention_flops", "other_bytes", "launches", "host_syncs"]
    assert all(whole.values())


def test_the_time_estimate_follows_the_slower_of_device_and_host():
    work = Work(matmul_flops=int(A100.flops), attention_flops=int(A100.flops), other_bytes=int(A100.memory_bw))
    assert time_model.compute_seconds(work, A100) == pytest.approx(3)
    assert time_model.compute_seconds(replace(work, launches=round(5 / A100.launch)), A100) == pytest.approx(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.long] * (name != "torch-cuda")) for name in ACCELERATORS]
)
@pytest.mark.parametrize("name", JOBS)
def test_real_jobs_stay_within_their_bytes(plan, monkeypatch, tmp_path, name, backend):
    model, settings, *bounds = JOBS[name]
    shutil.copy(MODELS / f"{model}.json", tmp_path / "config.json")
    monkeypatch.setenv("XSP_BACKEND", backend)
    paths = f"model.path={tmp_path}", f"data.path={tmp_path}/absent.jsonl", f"output.dir={tmp_path}/run"
    work = plan(*paths, *settings, "train.dtype=bfloat16", "--target", ACCELERATORS[backend])["work"]
    assert work["other_bytes"] <= bounds[backend != "torch-cuda"] * 1e9
