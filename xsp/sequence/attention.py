"""The entry point of context-parallel attention. It chooses a plan for each pack and runs it as one autograd node."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from xsp.api.ops import Tensor, Tensors
from xsp.comm.mesh import MeshShard, require_shard
from xsp.errors import InputError
from xsp.layout.dims import SP
from xsp.sequence.executor.executor import PlanExecutor
from xsp.sequence.input_checks import check_qkv, check_same_pack, check_sinks
from xsp.sequence.planner.cost import HeadShape, Planner
from xsp.sequence.planner.mask import Mask
from xsp.sequence.planner.plan import Plan
from xsp.sequence.planner.route import Part


class AttentionWork(NamedTuple):
    """The event that the flight recorder's listeners receive each time that a plan runs."""

    mask: Mask
    shape: HeadShape
    plan: Plan
    backward: bool = False
    sp_index: int = 0
    """This rank's index in the sp group."""

    def flops(self, rank: int) -> int:
        """Return the FLOPs of one rank of the sp group. Forward has two matmuls, and backward has five."""
        shape, pairs = self.shape, 0
        for tile in self.plan.tiles[rank]:
            before, after = self.mask.work_before(np.array([tile.queries.start, tile.queries.stop]))
            pairs += len(tile.heads) * int(after - before)
        return 2 * pairs * (3 * shape.dim + 2 * shape.value_dim if self.backward else shape.dim + shape.value_dim)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shard: MeshShard,
    *,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention within each document of the pack, and return the output for this rank's tokens.

    Every rank of the sp group must call it. `q` is [tokens, heads, dim]. `k` and `v` may have fewer heads, and `v` may
    have another head dimension. `scale` defaults to 1/sqrt(dim). With a sliding `window`, a query attends only to keys
    that are fewer than `window` positions away. `sinks` has one score per query head, which is added to every softmax
    as a key whose value is zero. Like any weight, it gets a partial gradient on each rank.
    """
    require_shard(shard, "attention")
    if window is not None and (not isinstance(window, Integral) or isinstance(window, bool) or window < 1):
        raise InputError(f"attention: window must be a positive integer or None, not {window!r}.")
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise InputError(f"attention: scale must be a finite number or None, not {scale!r}.")
    shard.cached("same pack", lambda: check_same_pack(shard))
    return attend(q, k, v, shard, "attention", scale=scale, window=window, causal=causal, sinks=sinks)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shard: MeshShard,
    where: str,
    *,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    results: dict[str, Any] | None = None,
) -> Tensor:
    """Compute `attention` without checking that the ranks hold the same pack, which avoids a device synchronization.

    xsp's own layers call this. `where` names the layer. If `results` is given, the first forward pass stores its output
    there, and the recomputation reuses that output instead of running attention again.
    """
    ops, shape = shard.mesh.ops, check_qkv(q, k, v, shard, where)
    if sinks is not None:
        check_sinks(sinks, shape, shard, where)
    (work, executor), recorder = _planned(shard, shape, causal, window), shard.mesh.recorder
    softmax_scale = shape.dim**-0.5 if scale is None else float(scale)
    parts: list[Part] = []
    extra = {} if sinks is None else {"sinks": ops.cast(sinks, "float32")}
    names = [*executor.local_names, *extra]

    def forward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
        local = dict(zip([*"qkv", *extra], inputs, strict=True))
        if results is not None and where in results:
            local["out"], kept = results.pop(where)
        else:
            recorder.announce(work)
            local["out"], kept = executor.forward(local, softmax_scale)
            if results is not None:
                results[where] = local["out"], kept
        parts[:] = kept
        return [local["out"]], [*(local[name] for name in names), *kept.values()]

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        recorder.announce(work._replace(backward=True))
        local = dict(zip(names, saved, strict=False), dout=grads[0])
        return executor.backward(local, dict(zip(parts, saved[len(names) :], strict=True)), softmax_scale)

    # A single autograd node makes a rank with no tokens or no tiles join every collective, also in backward.
    return ops.custom_vjp(forward, backward, q, k, v, *extra.values())[0]


def plan_for(shard: MeshShard, shape: HeadShape, causal: bool = True, window: int | None = None) -> PlanExecutor:
    """Choose the plan for the shard's pack, and return this rank's executor for it. This makes no framework call."""
    return _planned(shard, shape, causal, window)[1]


def _planned(
    shard: MeshShard, shape: HeadShape, causal: bool, window: int | None
) -> tuple[AttentionWork, PlanExecutor]:
    """Return the plan and its executor. They are cached for all shards that are derived from this one."""
    window = None if window is None or window >= shard.cu_seqlens[-1] else int(window)
    key = "attention", shape, causal, window

    def choose() -> tuple[AttentionWork, PlanExecutor]:
        mesh, mask = shard.mesh, Mask(shard.cu_seqlens, causal, window)
        planner = Planner(mask, shape, shard.sp_ranges, mesh.group(SP).ranks, mesh.backend.device.hardware)
        plan = planner.choose(mesh.dims.attention, mesh.dims.ring)
        work = AttentionWork(mask, shape, plan, sp_index=mesh.index("sp"))
        return work, PlanExecutor(mesh, shard.sp_ranges, mask, shape, plan)

    return shard.cached(key, lambda: shard.shared((key, shard.sp_ranges), choose))
