from dataclasses import replace

import numpy as np
import pytest

import xsp
from xsp.errors import InputError
from xsp.families import build_model, debug_hf_config
from xsp.hub.config.hf_config import HFConfig
from xsp.layout.dims import ParallelDims
from xsp.layout.shard_dim import ShardDim
from xsp.nn.blocks import DecoderLayer
from xsp.nn.flops import Flops
from xsp.nn.model import BlockContext
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Layer
from xsp.nn.workload import AttentionShape


@pytest.mark.parametrize(
    ("family", "change", "tp", "misfit", "fitting"),
    [
        ("llama", {"num_attention_heads": 9, "num_key_value_heads": 3}, 2, "9 query heads and 3 KV heads", "1, 3, 9"),
        ("qwen2", {"num_attention_heads": 12, "num_key_value_heads": 4}, 6, "4 KV heads", "1, 2, 4, 12"),
        ("llama", {"intermediate_size": 3}, 4, "3 MLP features", "1, 2"),
        ("qwen3_5_text", {"linear_num_value_heads": 2}, 4, "2 linear-attention value heads", "1, 2"),
    ],
)
def test_a_tp_that_cannot_work_is_rejected_with_those_that_would(family, change, tp, misfit, fitting):
    with pytest.raises(InputError, match=rf"{misfit} are not divisible by tp={tp}\. parallel\.tp can be {fitting}\. "):
        build_model(HFConfig(debug_hf_config(family) | change, "config.json")).check(ParallelDims(tp=tp))


class Holder(Layer):
    def __init__(self, layers):
        self.layers = layers


@pytest.mark.parametrize(
    "container", [list, tuple, lambda parts: dict(enumerate(parts)), lambda parts: {"all": (parts, [parts[0]])}]
)
def test_layers_in_any_container_keep_their_parameters_once_and_in_order(container):
    norms = [RMSNorm(name, 8, 1e-6) for name in "abc"]
    assert [parameter.name for parameter in Holder(container(norms)).parameters] == ["a.weight", "b.weight", "c.weight"]


def test_a_block_sums_the_auxiliary_losses_of_all_its_layers(mesh):
    ops = mesh.ops

    def adding(*factors):
        def sublayer(weights, x_TC, shard, memo):
            memo.losses += [ops.sum(ops.sum(x_TC, 1), 0) * factor for factor in factors]
            return x_TC * 0.0

        return sublayer

    block, shard = (
        DecoderLayer("b", 4, 0.0, adding(1.0, 10.0), adding(100.0)),
        xsp.pack([{"input_ids": [0]}]).shard(mesh),
    )
    x, weight = (ops.from_numpy(np.ones(shape, np.float32)) for shape in ((1, 4), (4,)))
    (loss,), pullback = ops.vjp(
        lambda w: [block({p.name: w for p in block.parameters}, x, shard, BlockContext())[1]], [weight]
    )
    assert float(ops.to_numpy(loss)) == pytest.approx(4 * 111)
    np.testing.assert_allclose(ops.to_numpy(pullback([loss / loss])[0]), 111, rtol=1e-6)


def test_an_outside_attention_layer_counts_in_the_flops():
    class Outside(Layer):
        def attention_shape(self):
            return AttentionShape(ShardDim(4, "heads"), ShardDim(2, "KV heads"), qk_dim=24, value_dim=16, window=7)

    model = build_model(HFConfig(debug_hf_config("llama"), "config.json"))
    flops = Flops.of(replace(model, layers=[DecoderLayer("b", 128, 1e-6, Outside(), Holder(()))]))
    assert flops.per_pair == {7: 3 * 2 * 4 * (24 + 16)}
