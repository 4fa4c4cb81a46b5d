"""Projections under tp, tested on a Gated DeltaNet layer with the sizes of Qwen3.5-4B."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest

import xsp
from tests.support import jobs
from tests.support.equal import assert_close
from xsp.comm.collectives import gather_over_tp
from xsp.comm.group import Group
from xsp.families import build_model, debug_hf_config
from xsp.hub.config.hf_config import HFConfig
from xsp.nn.blocks import DecoderLayer
from xsp.nn.delta_net import DeltaSpec, GatedDeltaNet
from xsp.nn.init import NormalInit
from xsp.nn.linear import project
from xsp.nn.lora.injection import LoraSpec, apply_lora
from xsp.nn.model import BlockContext

NAME, TOKENS, WIDTH = "layers.3.linear_attn", 256, 2560
SPEC = DeltaSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_kernel=4, eps=1e-6)


def layer_with_lora(width=WIDTH, spec=SPEC):
    block = DecoderLayer("layers.3", width, 1e-6, GatedDeltaNet(NAME, width, spec, NormalInit(std=0.02)), None)
    model = replace(build_model(HFConfig(debug_hf_config("llama"), "config.json")), layers=[block])
    return apply_lora(model, LoraSpec(8, 16)).layers[0].sublayers[0][1]


def values(name, shape, slices=()):
    """Return a slice of a random tensor that is identical in every process."""
    slices = slices or tuple(slice(0, size) for size in shape)
    mean, spread = {"A_log": (-4, 0.2), "norm": (1, 0.2), "conv1d": (0, 0.5), "x": (0, 1)}.get(
        name.removesuffix(".weight").rpartition(".")[2], (0, 0.02)
    )
    return NormalInit(mean, spread).values(0, name, shape, slices)


def weights_of(layer, mesh):
    param_shards = [parameter.shard(mesh.dims, mesh.rank) for parameter in layer.parameters]
    return {param.name: mesh.ops.from_numpy(param.load(lambda at: values(*at))) for param in param_shards}


def forward_backward(mesh):
    ops, layer, shard = mesh.ops, layer_with_lora(), xsp.pack(jobs.documents(TOKENS)).shard(mesh)
    weights, trained = weights_of(layer, mesh), [parameter for parameter in layer.parameters if parameter.requires_grad]
    x, dy = (ops.from_numpy(values(name, (TOKENS, WIDTH))[shard.indices]) for name in ("x", "dy"))
    projected = ops.concat(project([layer.in_projs], weights, x, shard), 1).shape

    def function(x, *factors):
        return [layer(weights | {p.name: f for p, f in zip(trained, factors, strict=True)}, x, shard, BlockContext())]

    with mock.patch.object(Group, "all_gather", autospec=True, side_effect=Group.all_gather) as gather:
        (y,), pullback = ops.vjp(function, [x, *(weights[parameter.name] for parameter in trained)])
        forward = gather.call_count
        dx, *grads = pullback([dy])
    param_shards = [parameter.shard(mesh.dims, mesh.rank) for parameter in trained]
    terms = {
        name: np.nan_to_num(term) for name, term in jobs.as_stored(mesh, zip(param_shards, grads, strict=True)).items()
    }
    return tuple(projected), (forward, gather.call_count - forward), ops.to_numpy(y), ops.to_numpy(dx), terms


@cache
def from_peft():
    import peft
    import torch
    from transformers import Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    layer = peft.inject_adapter_in_model(config, Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=WIDTH), 0))
    named = {
        f"{NAME}.{name}".replace(".default", "").replace(".base_layer", ""): w for name, w in layer.named_parameters()
    }
    for name, weight in named.items():
        weight.data = torch.from_numpy(values(name, tuple(weight.shape)))
    x = torch.tensor(values("x", (TOKENS, WIDTH)), requires_grad=True)
    y = layer(x[None])[0]
    y.backward(torch.from_numpy(values("dy", (TOKENS, WIDTH))))
    grads = {name: weight.grad.numpy() for name, weight in named.items() if weight.requires_grad}
    return {"y": y.detach().numpy(), "dx": x.grad.numpy(), **grads}


@pytest.mark.slow
def test_a_delta_net_with_lora_on_tp_4_gathers_once_and_equals_peft(ranks):
    projected, gathers, ys, dxs, terms = zip(*ranks(forward_backward, tp=4), strict=True)
    assert projected == ((256, 3088),) * 4
    # Backward gathers only the output's gradient. With frozen weights, it does not need the input again.
    assert gathers == ((1, 1),) * 4
    grads = {name: sum(own[name] for own in terms) for name in terms[0]}
    assert_close({"y": np.concatenate(ys), "dx": np.concatenate(dxs), **grads}, from_peft())


def gathering_twice(mesh):
    layer, shard = layer_with_lora(32, DeltaSpec(4, 4, 8, 8, 4, 1e-6)), xsp.pack(jobs.documents(TOKENS)).shard(mesh)
    gathered = gather_over_tp(mesh.ops.zeros([len(shard), 32], "float32"), shard)
    with pytest.raises(xsp.ShapeError) as error:
        layer(weights_of(layer, mesh), gathered, shard, BlockContext())
    return str(error.value)


def test_a_second_gather_is_rejected_where_it_would_happen(ranks):
    assert set(ranks(gathering_twice, tp=4)) == {
        "layers.3.linear_attn.in_proj_qkv: axis 'tokens' is 256, expected 64.\n"
        "That is 4 times too long and tp is 4: the sequence may have been gathered twice."
    }


def saved_rows(mesh):
    import torch

    layer, shard = layer_with_lora(32, DeltaSpec(4, 4, 8, 8, 4, 1e-6)), xsp.pack(jobs.documents(TOKENS)).shard(mesh)
    weights = {name: weight.requires_grad_() for name, weight in weights_of(layer, mesh).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        project([layer.in_projs], weights, torch.zeros(len(shard), 32, requires_grad=True), shard)
    return {(tuple(x.shape), x.untyped_storage().nbytes() // 4) for x in saved if x.shape[0] in (len(shard), TOKENS)}


def test_backward_saves_only_this_ranks_tokens_and_the_adapters_low_rank_activations(pool):
    assert pool.run(saved_rows, backend="torch-cpu", tp=2)[0] == {((128, 32), 128 * 32), ((256, 4 * 8), 256 * 4 * 8)}
