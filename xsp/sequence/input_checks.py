"""Checks of the inputs to attention and to the delta rule. They run before any tensor is sent."""

import zlib

from xsp.api.ops import FLOATS, Ops, Tensor, numpy_dtype
from xsp.comm.mesh import MeshShard
from xsp.errors import InputError, ShapeError
from xsp.layout.dims import SP
from xsp.sequence.planner.cost import HeadShape


def check_same_pack(shard: MeshShard) -> None:
    """Reject ranks that hold different packs. They would mix unrelated tokens, or abort inside a collective."""
    digest = zlib.crc32(shard.pack_fields["input_ids"].tobytes(), zlib.crc32(shard.cu_seqlens.tobytes()))
    group = shard.mesh.group(SP)
    packs = group.gather_numbers([shard.cu_seqlens[-1], len(shard.cu_seqlens) - 1, digest])
    for rank, other in zip(group.ranks, packs, strict=True):
        if (other != packs[0]).any():
            first, second = (f"{tokens:.0f} tokens in {count:.0f} documents" for tokens, count, _ in (packs[0], other))
            raise InputError(
                f"attention: ranks {group.ranks[0]} and {rank} are in one sp group, but hold different packs "
                f"({first}, and {second}). Choose each rank's data by mesh.index('dp'), not by its rank."
            )


def check_qkv(q: Tensor, k: Tensor, v: Tensor, shard: MeshShard, where: str) -> HeadShape:
    """Check the types and shapes of Q, K and V, and return their head counts and dimensions."""
    mesh, tokens = shard.mesh, len(shard)
    if not all(map(mesh.ops.is_tensor, (q, k, v))):
        raise InputError(f"{where}: q, k and v must be tensors of the backend {mesh.backend.name} (see XSP_BACKEND).")
    query = mesh.axes(f"{where}: q", tokens=tokens).check(q, "tokens heads dim")
    key = mesh.axes(f"{where}: k", tokens=tokens, dim=query["dim"]).check(k, "tokens kv_heads dim")
    value = mesh.axes(f"{where}: v", tokens=tokens, kv_heads=key["kv_heads"]).check(v, "tokens kv_heads dim")
    if not key["kv_heads"] or not query["heads"] or query["heads"] % key["kv_heads"]:
        raise ShapeError(
            f"{where}: {query['heads']} query heads are not a positive multiple of {key['kv_heads']} KV heads. "
            "Pass all heads: xsp splits them itself."
        )
    itemsize = numpy_dtype(common_dtype(mesh.ops, q, k, v, where)).itemsize
    return HeadShape(query["heads"], key["kv_heads"], key["dim"], value["dim"], itemsize)


def check_sinks(sinks: Tensor, shape: HeadShape, shard: MeshShard, where: str) -> None:
    """Check that the attention sinks are one floating-point number per query head."""
    mesh = shard.mesh
    if not mesh.ops.is_tensor(sinks) or mesh.ops.dtype(sinks) not in FLOATS:
        raise InputError(f"{where}: sinks must be a floating-point tensor of the backend {mesh.backend.name}.")
    mesh.axes(f"{where}: sinks", heads=shape.heads).check(sinks, "heads")


def common_dtype(ops: Ops, q: Tensor, k: Tensor, v: Tensor, where: str) -> str:
    """Return the dtype of Q, K and V, which must all have the same floating-point dtype."""
    dtypes = [ops.dtype(x) for x in (q, k, v)]
    if len(set(dtypes)) > 1 or dtypes[0] not in FLOATS:
        raise InputError(
            f"{where}: q is {dtypes[0]}, k is {dtypes[1]} and v is {dtypes[2]}. "
            f"Cast them all to one of {', '.join(FLOATS)}."
        )
    return dtypes[0]
