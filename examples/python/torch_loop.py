"""A torch model of your own, in a loop of your own.

XSP_BACKEND=torch torchrun --nproc-per-node 2 examples/python/torch_loop.py
"""

import torch

import xsp

WIDTH, HEADS, KV_HEADS, DIM = 48, 6, 1, 8  # Any number of ranks can share these heads.
TEXTS = ["The light shows three white flashes every twenty seconds.", "The boat comes on Tuesdays.", "Mind the reef."]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(256, WIDTH), torch.nn.Embedding(64, WIDTH)
        self.qkv, self.out = torch.nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM), torch.nn.Linear(HEADS * DIM, WIDTH)
        self.head = torch.nn.Linear(WIDTH, 256, bias=False)

    def forward(self, shard):
        ids, positions = (torch.tensor(x, device=self.head.weight.device) for x in (shard.input_ids, shard.positions))
        x = self.tokens(ids) + self.positions(positions)
        q, k, v = self.qkv(x).unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        x = x + self.out(xsp.attention(q, k, v, shard).flatten(1))
        return xsp.cross_entropy(x, self.head.weight, shard)


mesh = xsp.init(dp=1, sp=2)
torch.manual_seed(0)  # Every rank must start from the same weights.
model = Model().to(mesh.backend.name.removeprefix("torch-"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for step in range(1, 11):
    loss = model(xsp.pack({"input_ids": list(text.encode())} for text in TEXTS).shard(mesh))
    loss.backward()
    grads = xsp.sum_gradients([weight.grad for weight in model.parameters()], mesh)
    for weight, grad in zip(model.parameters(), grads, strict=True):
        weight.grad = grad
    optimizer.step()
    optimizer.zero_grad()
    loss = xsp.sum_gradients(loss.detach(), mesh)
    if mesh.rank == 0:
        print(f"step {step} loss {loss:.6f}")
mesh.close()
