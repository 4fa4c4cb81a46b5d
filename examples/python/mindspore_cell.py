"""A MindSpore cell of your own, in a loop of your own. It runs in PyNative mode.

XSP_BACKEND=mindspore torchrun --nproc-per-node 2 examples/python/mindspore_cell.py

On Ascend, msrun can start the ranks too.
"""

import mindspore as ms
from mindspore import nn, ops
from mindspore.common.initializer import Normal

import xsp

WIDTH, HEADS, KV_HEADS, DIM = 48, 6, 1, 8  # Any number of ranks can share these heads.
TEXTS = ["The light shows three white flashes every twenty seconds.", "The boat comes on Tuesdays.", "Mind the reef."]


class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = (nn.Embedding(rows, WIDTH, embedding_table=Normal(1.0)) for rows in (256, 64))
        self.qkv, self.out = nn.Dense(WIDTH, (HEADS + 2 * KV_HEADS) * DIM), nn.Dense(HEADS * DIM, WIDTH)
        self.head = nn.Dense(WIDTH, 256, has_bias=False)

    def construct(self, shard):
        x = self.tokens(ms.Tensor(shard.input_ids)) + self.positions(ms.Tensor(shard.positions))
        q, k, v = ops.split(self.qkv(x).reshape(len(shard), -1, DIM), [HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + self.out(xsp.attention(q, k, v, shard).reshape(len(shard), HEADS * DIM))
        return xsp.cross_entropy(x, self.head.weight, shard)


mesh = xsp.init(dp=1, sp=2)
ms.set_seed(0)  # Every rank must start from the same weights.
model = Model()
optimizer = nn.SGD(model.trainable_params(), learning_rate=0.2)
loss_and_grads = ms.value_and_grad(model, None, model.trainable_params())

for step in range(1, 11):
    loss, grads = loss_and_grads(xsp.pack({"input_ids": list(text.encode())} for text in TEXTS).shard(mesh))
    optimizer(xsp.sum_gradients(grads, mesh))
    loss = xsp.sum_gradients(loss, mesh)
    if mesh.rank == 0:
        print(f"step {step} loss {loss.asnumpy():.6f}")
mesh.close()
