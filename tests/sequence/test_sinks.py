"""`xsp.attention` with sinks, against torch's autograd in float64."""

import numpy as np
import pytest

import xsp
from tests.support import float64
from tests.support.attention import PLANS, Case, whole
from tests.support.equal import assert_close
from tests.support.jobs import documents

CASES = [Case((40, 3, 17), 5, 1, window=7), Case((2,)), Case((14, 9), 6, 3, 8, 5, causal=False, scale=0.3)]


def sinks_of(case):
    return np.linspace(-3, 40, case.heads, dtype=np.float32) * np.float32([1, 0.1] * 3)[: case.heads] / 4


def attend(mesh, hardware):
    mesh.backend.device.hardware, ops, results = hardware, mesh.ops, []
    for case in CASES:
        shard = xsp.pack(documents(*case.lengths)).shard(mesh)
        *qkv, dout = (ops.from_numpy(x[shard.indices]) for x in case.inputs())
        options = {"scale": case.scale, "window": case.window, "causal": case.causal}
        (out,), pullback = ops.vjp(
            lambda q, k, v, sinks, shard=shard, options=options: [
                xsp.attention(q, k, v, shard, sinks=sinks, **options)
            ],
            [*qkv, ops.from_numpy(sinks_of(case))],
        )
        *rows, dsinks = map(ops.to_numpy, [out, *pullback([dout])])
        results.append(((shard.indices, dict(zip(("out", "dq", "dk", "dv"), rows, strict=True))), dsinks))
    return results


def expected(case):
    import torch

    q, k, v, dout, sinks = (torch.tensor(x).double().requires_grad_() for x in (*case.inputs(), sinks_of(case)))
    keys, values = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, keys) * (case.scale or case.dim**-0.5)
    scores = scores.masked_fill(~torch.tensor(float64.visible(case.lengths, case.window, case.causal)), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2).softmax(2)[..., :-1]
    out = torch.einsum("hts,she->the", weights, values)
    results = out.detach(), *torch.autograd.grad(out, (q, k, v, sinks), dout)
    return {name: x.numpy() for name, x in zip(("out", "dq", "dk", "dv", "dsinks"), results, strict=True)}


@pytest.mark.parametrize("plan", PLANS)
def test_sinks_equal_their_definition_under_every_plan(ranks, plan):
    options, hardware = PLANS[plan]
    for case, *results in zip(CASES, *ranks(attend, hardware, sp=3, **options), strict=True):
        rows, dsinks = zip(*results, strict=True)
        assert_close(whole(rows) | {"dsinks": sum(dsinks)}, expected(case))


def test_sinks_of_the_wrong_shape_or_type_are_rejected(mesh):
    x, shard = mesh.ops.zeros([3, 4, 8], "float32"), xsp.pack(documents(3)).shard(mesh)
    with pytest.raises(xsp.ShapeError, match="attention: sinks"):
        xsp.attention(x, x, x, shard, sinks=mesh.ops.zeros([2], "float32"))
    with pytest.raises(xsp.InputError, match="sinks must be a floating-point tensor"):
        xsp.attention(x, x, x, shard, sinks=[0.0] * 4)
