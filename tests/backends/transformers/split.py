"""A rank's side of these tests: a user's step on a split model."""

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from tests.support import reference
from tests.support.jobs import Result
from xsp_torch.transformers import sequence_parallel


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().float().cpu().numpy()


def result_of(model, loss):
    grads = reference.unstacked({name: whole(weight.grad) for name, weight in reference.trained(model).items()})
    return Result(loss, np.sqrt(sum(np.sum(grad.astype(np.float64) ** 2) for grad in grads.values())), grads)


def gradients(mesh, folder, step, prepare=None, *, dtype="float32", lora=None, autocast=False):
    """`step` has, for each dp rank, the documents of each micro-batch. `prepare` may change the model first."""
    model = reference.load(folder, dtype, lora)
    if prepare:
        prepare(model, mesh)
    parallel = sequence_parallel(model, mesh)
    batches = [parallel.batch(documents) for documents in step[mesh.index("dp")]]
    total, losses = parallel.count_targets(batches) if len(batches) > 1 else None, []
    for batch in batches:
        with torch.autocast(parallel.device.type, torch.bfloat16, enabled=autocast):
            losses.append(parallel.loss(batch, total_targets=total))
        losses[-1].backward()
    parallel.sum_gradients()
    return result_of(model, sum(losses).item())
