"""The code that each rank runs in these tests: a user's training step on a sequence-parallel model."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.support import reference
from tests.support.jobs import Result
from xsp_torch.transformers import sequence_parallel


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().float().cpu().numpy()


def shard(model, mesh, *, shape=None, head=None, recompute=False, **options):
    """Apply FSDP2. `head` names the modules that form a separate FSDP unit for the LM head."""
    shape = shape or (mesh.dims.world,)
    options["mesh"] = init_device_mesh(mesh.ops.device.type, shape, mesh_dim_names=("copy", "part")[-len(shape) :])
    if recompute:
        model.gradient_checkpointing_enable()
    for layer in model.get_decoder().layers:
        fully_shard(layer, **options)
    if head:
        fully_shard([model.get_submodule(name) for name in head], **options)
    fully_shard(model, **options)


def result_of(model, loss):
    grads = {name: whole(weight.grad) for name, weight in reference.trained(model).items()}
    return Result.of(loss, reference.unstacked(grads, model.config.model_type))


def gradients(mesh, folder, step, prepare=None, *, dtype="float32", lora=None, autocast=False):
    """Run one step. `step` holds, per dp rank, the documents of each micro-batch. `prepare` may modify the model."""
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
