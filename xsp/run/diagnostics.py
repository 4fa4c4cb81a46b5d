"""Explaining a failed step: which tensor has NaN or infinite values, and how to avoid running out of memory (OOM)."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from xsp.api.ops import Tensor, numpy_dtype
from xsp.comm.mesh import Mesh
from xsp.config.schema import Config
from xsp.errors import XspError
from xsp.hub.finite import is_finite
from xsp.layout.dims import ZERO_BUBBLE
from xsp.nn.model import Model
from xsp.train.optim.bucket import Bucket
from xsp.train.trainer import Trainer

ACTIVATIONS = "activations"
LOADING = "loading"
"""The flight recorder's scope while a rank creates its weights and optimizer state."""
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|memory not enough|"
    r"allocate (device )?memory failed|bad_alloc",
    re.I,
)


def first_nonfinite_weight(trainer: Trainer, model: Model) -> str | None:
    """Return the first trainable parameter that is not finite in its compute dtype. All ranks must call this."""
    return _first(list(model.parameters), trainer, lambda bucket: (bucket.master, bucket.flat_param.dtype))


def first_nonfinite_gradient(trainer: Trainer, model: Model) -> str | None:
    """Return the first parameter of the backward pass with a non-finite gradient, after a step without an update."""
    # Copy, because storage that NumPy has viewed can no longer be freed.
    return _first(
        list(model.parameters)[::-1], trainer, lambda b: (trainer.mesh.ops.copy(b.final_gradient()), "float32")
    )


def _first(names: list[str], trainer: Trainer, shard_of: Callable[[Bucket], tuple[Tensor, str]]) -> str | None:
    """Return the first of `names` that has NaN or infinite values in any rank's shard of a bucket."""
    order, first = {name: number for number, name in enumerate(names)}, len(names)
    for bucket in trainer.optimizer.buckets:
        trainer.mesh.recorder.enter_scope("the search for NaN and infinite values")
        (shard, dtype), end = shard_of(bucket), -bucket.flat_param.local_range.start
        values = trainer.mesh.ops.to_numpy(shard)
        for param in bucket.flat_param.layout:
            start, end = end, end + param.size
            if not is_finite(values[max(start, 0) : max(end, 0)], numpy_dtype(dtype)):
                first = min(first, order[param.name])
    first = int(trainer.mesh.gather_numbers([first]).min())
    return names[first] if first < len(names) else None


@contextmanager
def explain_oom(mesh: Mesh, config: Config) -> Iterator[None]:
    """Turn an out-of-memory error into a message that names the layer and the settings that would save memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        place, state = mesh.recorder.place, ("optimizer", "gradients", "weights")
        hints = oom_hints(config, *(state if place == LOADING else (ACTIVATIONS, *state)))
        raise XspError(
            f"Rank {mesh.rank} ran out of memory at {place}. Try {hints}. xsp plan shows the memory use per rank."
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an OOM error. Only torch has a class for it, and only on accelerators."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def oom_hints(config: Config, *kinds: str) -> str:
    """List the settings that save memory for these `kinds` of tensor, except for those already in use."""
    train, parallel = config.train, config.parallel
    hints: list[tuple[str, bool]] = []
    for kind in kinds:
        if kind == ACTIVATIONS:
            hints += [
                ("train.recompute=full", train.recompute != "full"),
                ("train.mlp_tile=4096", not train.mlp_tile),
                ("train.offload=true", train.recompute != "none" and not train.offload),
                ("parallel.pp_schedule=1f1b", parallel.pp > 1 and parallel.pp_schedule == ZERO_BUBBLE),
                ("a smaller train.micro_batch", train.micro_batch > 1),
                ("a larger parallel.sp or parallel.tp", True),
            ]
        else:
            stage = {"optimizer": 1, "gradients": 2, "weights": 3}[kind]
            hints += [
                (f"parallel.zero={stage}", parallel.zero < stage),
                ("optim.offload=true", kind == "optimizer" and not config.optim.offload),
                ("a larger parallel.zero_group", parallel.zero_group != "auto"),
                ("LoRA", kind != "weights" and not config.lora.rank),
                ("more ranks in parallel.tp or parallel.pp", True),
            ]
    return ", ".join(dict.fromkeys(hint for hint, applies in hints if applies))
