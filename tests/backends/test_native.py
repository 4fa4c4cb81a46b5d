"""xsp's functions inside each framework's own autograd, as a user's loop calls them."""

import numpy as np
import pytest

import xsp
from tests.support import float64
from tests.support.equal import assert_close
from tests.support.jobs import documents

LENGTHS = 9, 6
X, WEIGHT = (np.random.default_rng(3).standard_normal(shape, np.float32) for shape in ((15, 3, 4), (96, 12)))


def loss_of(x, weight, shard):
    return xsp.cross_entropy(xsp.attention(x, x, x, shard).reshape(len(shard), 12), weight, shard)


def with_torch(mesh):
    import torch.utils.checkpoint

    shard = xsp.pack(documents(*LENGTHS)).shard(mesh)
    x, weight = (torch.tensor(array, requires_grad=True) for array in (X[shard.indices], WEIGHT))
    torch.utils.checkpoint.checkpoint(loss_of, x, weight, shard, use_reentrant=False).backward()
    return xsp.gather_tokens(x.grad, shard).numpy(), xsp.sum_gradients(weight.grad, mesh).numpy()


def with_mindspore(mesh):
    import mindspore as ms

    shard = xsp.pack(documents(*LENGTHS)).shard(mesh)
    weight = ms.Parameter(ms.Tensor(WEIGHT), name="weight")
    _, (dx, dweights) = ms.value_and_grad(lambda x: loss_of(x, weight, shard), 0, [weight])(ms.Tensor(X[shard.indices]))
    return xsp.gather_tokens(dx, shard).asnumpy(), xsp.sum_gradients(dweights, mesh)[0].asnumpy()


@pytest.mark.parametrize(("name", "task"), [("torch-cpu", with_torch), ("mindspore-cpu", with_mindspore)])
@pytest.mark.slow
def test_a_users_own_backward_gives_the_right_gradients(pool, name, task):
    seen, targets = float64.visible(LENGTHS), xsp.pack(documents(*LENGTHS)).targets
    hidden = float64.attention(X, X, X, X, seen, 0.5)["out"].reshape(15, 12)
    head = float64.cross_entropy(hidden, WEIGHT, targets, 13)
    grads = float64.attention(X, X, X, head["dhidden"].reshape(15, 3, 4), seen, 0.5)
    found = pool.run(task, backend=name, sp=2)
    assert_close(
        {"dx": found[1][0], "dweight": found[1][1]},
        {"dx": grads["dq"] + grads["dk"] + grads["dv"], "dweight": head["dweight"]},
    )


def largest_tensor(mesh, window):
    """The most elements in any tensor that torch makes in attention's forward and backward, over 2,048 tokens."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    x = torch.randn(2048, 1, 8, requires_grad=True)
    with Watch():
        xsp.attention(x, x, x, xsp.pack(documents(2048)).shard(mesh), window=window).sum().backward()
    return max(sizes)


@pytest.mark.parametrize("kernels", ["fused", "portable"])
@pytest.mark.parametrize("window", [None, 1000])
def test_no_path_builds_tokens_by_tokens(pool, kernels, window):
    (largest,) = pool.run(largest_tensor, window, backend="torch-cpu", environment={"XSP_KERNELS": kernels})
    assert largest < 2048 * 2048 / 10
