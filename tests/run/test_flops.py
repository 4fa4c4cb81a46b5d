from functools import partial
from unittest import mock

import numpy as np
import pytest

import xsp
from tests.support import jobs
from tests.support.dryruns import small
from xsp.api.kernels import Kernels
from xsp.config.load import load
from xsp.layout.dims import ParallelDims
from xsp.layout.hardware import peak_flops
from xsp.nn.flops import Flops
from xsp.nn.lora.injection import LoraSpec, apply_lora
from xsp.tools.dryrun import DryRun, meta_backend

LENGTHS = np.array([23, 1, 9])


def counted_without_attention(model, pack):
    """Count matmul FLOPs in a dry run. Attention kernels recompute scores, so a formula checks them below."""

    def attend(q, k, v, shard, name, **_):
        return q[..., : v.shape[2]] + k.sum() + v.sum()

    config, backend = load(["model.path=unused", "data.path=unused"]), meta_backend()
    backend.kernels.grouped_matmul = partial(Kernels.grouped_matmul, backend.kernels)  # The meta one is a no-op.
    with mock.patch("xsp.nn.self_attention.attend", attend), mock.patch("xsp.nn.latent_attention.attend", attend):
        dry_run = DryRun.of(backend, ParallelDims(), 0).run(model, config, "float32", [pack])
    return sum(visit.work.matmul_flops for visit in dry_run.phases)


def on_zeros(model):
    """Return the FLOPs per token spent on the zeros of block-diagonal B factors, which are not model FLOPs."""
    neighbours = {"q_proj": 2, "k_proj": 2, "v_proj": 2, "gate_proj": 1, "up_proj": 1}
    factors = [(name.split(".")[-3], shape) for name, shape in model.trained_shapes.items() if "lora_B" in name]
    return 6 * sum(np.prod(shape) * neighbours.get(layer, 0) for layer, shape in factors)


@pytest.mark.parametrize(
    ("family", "targets", "error"),
    [
        ("llama", None, 0),
        ("chatglm", None, 0),
        ("llama", "all-linear", 0),
        ("llama", r".*layers\.1\..*_proj", 0),
        # The weighted sum of a token's expert outputs also runs as a matmul.
        ("deepseek_v3", None, 0.01),
        ("qwen3_moe", None, 0.01),
    ],
)
def test_the_weights_flops_are_those_that_a_dry_run_counts(family, targets, error):
    model = apply_lora(small(family), LoraSpec(4, 8, targets=targets)) if targets else small(family)
    first, *others = jobs.documents(*LENGTHS)
    pack, flops = xsp.pack([jobs.targets_at(first, {3, 4}), *others]), Flops.of(model)
    flops.per_pair.clear()
    counted = counted_without_attention(model, pack) - on_zeros(model) * LENGTHS.sum()
    assert flops.step(LENGTHS, pack.target_count) == pytest.approx(counted, rel=error)


@pytest.mark.parametrize("window", [None, 4])
def test_attention_counts_the_pairs_that_a_query_sees(window):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    windowed = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1} if window else {}
    flops = Flops.of(small("qwen2", **sizes, **windowed))
    pairs = sum(min(n + 1, reach or 99) for reach in (None, window) for length in LENGTHS for n in range(length))
    assert flops.step(LENGTHS, 0) - flops.per_token * LENGTHS.sum() == pairs * 6 * (8 + 8) * 2 * 3


def test_latent_attention_has_wider_keys_than_values():
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}
    model = small("deepseek_v3", **sizes, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=6)
    assert Flops.of(model).per_pair == {None: 2 * 4 * (8 + 4 + 6) * 2 * 3}


def test_linear_attention_costs_the_same_for_any_length_of_document():
    flops = Flops.of(small("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention"] * 2))
    assert flops.step(np.array([32]), 8) == flops.step(np.array([16, 16]), 8) > 0


@pytest.mark.parametrize(
    ("device", "dtype", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 312),
        ("NVIDIA A100 80GB PCIe", "float32", 19.5),
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA H100 PCIe", "bfloat16", 756),
        ("NVIDIA H200 NVL", "bfloat16", 835),
        ("Ascend910B1", "bfloat16", 363.7),
        ("Ascend910B2C", "bfloat16", 353.9),
        ("Ascend910B3", "bfloat16", 294.9),
        ("Ascend910B4-1", "bfloat16", 245.8),
        ("Ascend910_9392", "bfloat16", 363.7),
        ("Ascend910_9382", "bfloat16", 353.9),
        ("Ascend910_9372", "bfloat16", 294.9),
        ("Ascend910_9362", "bfloat16", 245.8),
        ("Ascend910_9579", "bfloat16", None),
        ("Ascend910B3", "float32", None),
        ("Ascend910B", "bfloat16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bfloat16", None),
        ("NVIDIA RTX A1000", "bfloat16", None),
        ("NVIDIA H20", "bfloat16", None),
        ("", "float32", None),
    ],
)
def test_only_known_devices_have_a_peak(device, dtype, teraflops):
    assert peak_flops(device, dtype) == (teraflops and teraflops * 1e12)
