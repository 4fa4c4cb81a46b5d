"""The collectives that `xsp doctor` tests.

`standard_calls` lists a fixed set for every process group. For a backend that cannot do a dry run, `attention_calls`
and `estimated_calls` approximate the collectives of the job.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from xsp.api.backend import Backend
from xsp.api.fake import FAKE_ATTENTION, FakeTransport
from xsp.api.kernels import Kernels
from xsp.api.ops import numpy_dtype
from xsp.api.portable.moe import even_choices
from xsp.comm.flight_recorder import CollectiveLog
from xsp.comm.mesh import Channel, Mesh, MeshShard, standard_groups
from xsp.comm.token_dispatcher import expert_chunks
from xsp.config.schema import Config
from xsp.layout.dims import SP, TP, GroupSpec, ParallelDims, RankCoord
from xsp.layout.pack import Pack
from xsp.layout.shard import Shard, even_split
from xsp.nn.model import Model
from xsp.nn.parameter import Role
from xsp.nn.workload import AttentionShape, LinearAttentionShape, RoutingShape
from xsp.sequence.attention import attend
from xsp.sequence.linear.conv import Halo
from xsp.sequence.linear.state import StateExchange, scan_segments
from xsp.tools.dryrun import CollectiveSpec
from xsp.train.optim.zero import ZeroConfig
from xsp.train.pipeline.schedules import Schedule
from xsp.train.pipeline.simulator import SendRecv, actions

_WIDTH = 128
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 1 << 18, 1 << 24
"""The number of elements in a standard call. It is large enough to measure bandwidth rather than latency."""

_ALL_TO_ALL_PATTERNS: dict[str, Callable[[int, int], float]] = {
    "even": lambda source, target: 1,
    "uneven": lambda source, target: (1 + (source + 2 * target) % 5) / 5,
    "one-rank-idle": lambda source, target: 0 if 0 in (source, target) else 1,
    "empty": lambda source, target: 0,
}
"""The all-to-all patterns. Each returns the fraction of an equal split that `source` sends to `target`."""


def standard_calls(mesh: Mesh) -> Iterator[tuple[str, CollectiveSpec]]:
    """Yield the name and the spec of each kind of collective on each process group.

    Reductions use float32, as in training. All ranks get the same names, even a rank that is alone in its group, as a
    middle pipeline stage is in the group for tied weights.
    """
    device, seen = mesh.backend.device, set()
    for channel, group_spec in dict.fromkeys([*standard_groups(mesh.dims), *mesh.groups]):
        group = mesh.group(group_spec, channel)
        partition = channel, mesh.dims.groups(group_spec)
        if len(partition[1]) == mesh.dims.world or partition in seen:
            continue
        seen.add(partition)
        rows = max((_ACCELERATOR_ELEMENTS if device.accelerator else _CPU_ELEMENTS) // (_WIDTH * group.size), 5)
        yield "all_reduce", CollectiveSpec("all_reduce", group_spec, channel, (rows * group.size, _WIDTH), "float32")
        yield (
            "reduce_scatter",
            CollectiveSpec("reduce_scatter", group_spec, channel, (rows * group.size, _WIDTH), "float32"),
        )
        yield "all_gather", CollectiveSpec("all_gather", group_spec, channel, (rows, _WIDTH), device.dtypes[0])
        for kind, fraction in _ALL_TO_ALL_PATTERNS.items():
            send = tuple(int(rows * fraction(group.index, other)) for other in range(group.size))
            receive = tuple(int(rows * fraction(other, group.index)) for other in range(group.size))
            call = CollectiveSpec(
                "all_to_all", group_spec, channel, (sum(send), _WIDTH), device.dtypes[0], send, receive
            )
            yield f"{kind} all_to_all", call
        equal = (rows,) * group.size
        shape = (sum(equal), _WIDTH)
        yield (
            "all_to_all_even",
            CollectiveSpec("all_to_all_even", group_spec, channel, shape, device.dtypes[0], equal, equal),
        )
        send, receive = (
            tuple(shape[0] * (other == (group.index + direction) % group.size) for other in range(group.size))
            for direction in (1, -1)
        )
        yield "send_recv", CollectiveSpec("send_recv", group_spec, channel, shape, device.dtypes[0], send, receive)


def attention_calls(
    model: Model, backend: Backend, dims: ParallelDims, rank: int, dtype: str, pack: Pack
) -> list[CollectiveSpec]:
    """Return the sp collectives of this stage's attention layers, forward and backward.

    Each distinct layer shape runs once on zeros, with a fake transport and a fake attention kernel.
    """
    if dims.sp == 1:
        return []
    transport = FakeTransport(backend.ops, rank, dims.world)
    mesh, log = (
        Mesh.connect(replace(backend, kernels=Kernels(backend.ops, FAKE_ATTENTION)), dims, transport),
        CollectiveLog(),
    )
    mesh.recorder.listeners.append(log)
    shard = pack.shard(mesh)
    layers = (layer for block in model.stage(dims, dims.index("pp", rank)) for layer in block.layers())
    for shape in dict.fromkeys(layer.attention_shape() for layer in layers):
        if isinstance(shape, AttentionShape):
            _attend(shape, shard.tp_gathered, dtype)
        elif shape:
            _exchange_states(shape, shard.tp_gathered, dtype)
    return [CollectiveSpec.of(entry, SP) for entry in log]


def _attend(shape: AttentionShape, shard: MeshShard, dtype: str) -> None:
    ops, heads, kv_heads = shard.mesh.ops, shard.mesh.local_count(shape.heads), shard.mesh.local_count(shape.kv_heads)
    sizes = (heads, shape.qk_dim), (kv_heads, shape.qk_dim), (kv_heads, shape.value_dim)
    inputs = [ops.zeros([len(shard), *size], dtype) for size in sizes]
    outputs, pullback = ops.vjp(lambda q, k, v: [attend(q, k, v, shard, "attention", window=shape.window)], inputs)
    pullback(outputs)


def _exchange_states(shape: LinearAttentionShape, shard: MeshShard, dtype: str) -> None:
    """Run the Gated DeltaNet's exchanges of convolution halos and recurrent states, forward and backward."""
    mesh, segments = shard.mesh, scan_segments(shard.cu_seqlens, shard.sp_ranges)
    heads, dim, width = mesh.local_count(shape.value_heads), shape.key_heads.width, shape.value_heads.width
    x_TC = mesh.ops.zeros([len(shard), 2 * mesh.local_count(shape.key_heads) * dim + heads * width], dtype)
    effects = dict.fromkeys(segments, (mesh.ops.zeros([heads, dim, width], "float32"), None))
    for backward in (False, True):
        Halo(shard, shape.conv_kernel - 1, 1 if backward else -1).exchange(*[x_TC] * (1 + backward)).wait()
        StateExchange(mesh.group(SP), segments, backward=backward)(effects, heads, dim, width)


def estimated_calls(
    model: Model, config: Config, dims: ParallelDims, rank: int, dtype: str, pack: Pack
) -> list[CollectiveSpec]:
    """Estimate the large collectives of this rank's stage from the config. `attention_calls` covers those over sp."""
    coord = RankCoord(dims, rank)
    shard, blocks = pack.shard(coord), model.stage(dims, dims.index("pp", rank))
    routings = dict.fromkeys(shape for block in blocks for layer in block.layers() if (shape := layer.routing_shape()))
    calls = [
        *_tp_calls(shard, model.width, dtype),
        *(call for routing in routings for call in _ep_calls(routing, shard, model.width, dtype)),
        *_pp_calls(shard, model.width, dtype),
        *_zero_calls(model, ZeroConfig.of(config.parallel, dims), coord, dtype),
    ]
    return [call for call in calls if len(coord.members(call.group_spec)) > 1]


def _tp_calls(shard: Shard[RankCoord], width: int, dtype: str) -> Iterator[CollectiveSpec]:
    if not shard.tp_ranges:
        yield CollectiveSpec("all_reduce", TP, Channel.ACTIVATIONS, (len(shard), width), dtype)
    elif most := max(shard.tp_sizes):
        yield CollectiveSpec("all_gather", TP, Channel.ACTIVATIONS, (most, width), dtype)
        yield CollectiveSpec("reduce_scatter", TP, Channel.ACTIVATIONS, (most * shard.mesh.dims.tp, width), dtype)


def _ep_calls(routing: RoutingShape, shard: Shard[RankCoord], width: int, dtype: str) -> Iterator[CollectiveSpec]:
    """Yield the MoE dispatch and combine all-to-alls, assuming uniform routing and the same pack on every dp rank."""
    (dims, rank), members = shard.mesh, shard.mesh.members(shard.mesh.dims.experts)
    totals = (sum(map(len, shard.sp_ranges[dims.index("sp", member)])) for member in members)
    tokens = (len(even_split(total, dims.tp)[dims.index("tp", rank)][0]) for total in totals)
    choices = (even_choices(n, routing.top_k, routing.experts).ravel() for n in tokens)
    counts = np.stack([np.bincount(own, minlength=routing.experts).reshape(dims.ep, -1) for own in choices])
    for chunk in expert_chunks(routing.experts, dims.ep):
        rows = counts[..., chunk].sum(2)
        out, back = (tuple(sizes[members.index(rank)].tolist()) for sizes in (rows, rows.T))
        for send, receive in ((out, back), (back, out)):
            shape = sum(send), width
            yield CollectiveSpec("all_to_all", dims.experts, Channel.ACTIVATIONS, shape, dtype, send, receive)


def _pp_calls(shard: Shard[RankCoord], width: int, dtype: str) -> Iterator[CollectiveSpec]:
    """Yield the transfers that the pipeline schedule has for one micro-batch."""
    dims, stage = shard.mesh.dims, shard.mesh.dims.index("pp", shard.mesh.rank)
    for action in actions(Schedule.of(dims, 1))[stage]:
        if isinstance(action, SendRecv):
            order, link = 1 if stage < action.peer else -1, dims.pp_link(stage, action.peer)
            send, receive = ((0, len(shard) if work else 0)[::order] for work in (action.send, action.receive))
            yield CollectiveSpec("send_recv", link, Channel.PIPELINE, (sum(send), width), dtype, send, receive)


def _zero_calls(model: Model, sharding: ZeroConfig, coord: RankCoord, dtype: str) -> Iterator[CollectiveSpec]:
    """Yield the weight all-gather and the gradient reductions for each of the optimizer's buckets."""
    dims, stages = coord.dims, model.stages(coord.dims)
    users: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for block in model.stage(dims, dims.index("pp", coord.rank)):
        for parameter in block.parameters:
            users[parameter.name] += (block.name,)
    sizes: Counter[tuple[tuple[str, ...], tuple[int, ...], GroupSpec, bool]] = Counter()
    for name, blocks in users.items():
        param_shard = model.parameters[name].shard(*coord)
        if param_shard.parameter.requires_grad or (
            sharding.zero == 3 and param_shard.parameter.role is not Role.BUFFER
        ):
            sizes[blocks, stages[name], param_shard.grad_group, param_shard.parameter.requires_grad] += param_shard.size
    for (_, tied, group_spec, requires_grad), size in sizes.items():
        shard_group, replica_group = sharding.shard_and_replica_groups(group_spec, dims)
        ranks = len(coord.members(shard_group))
        shard_size = -(-size // ranks)
        yield CollectiveSpec("all_gather", shard_group, Channel.WEIGHTS, (shard_size,), dtype)
        if requires_grad:
            yield CollectiveSpec("reduce_scatter", shard_group, Channel.WEIGHTS, (shard_size * ranks,), "float32")
            for others in (replica_group, dims.tied_embedding_group(tied)):
                yield CollectiveSpec("all_reduce", others, Channel.WEIGHTS, (shard_size,), "float32")


def buffer_bytes(call: CollectiveSpec, members: int) -> int:
    """Return the total size in bytes of a collective's input and output."""
    rows = call.shape[0] if call.shape else 1
    results = {"all_gather": rows * members, "reduce_scatter": rows // members}
    result = sum(call.receive) if call.send else results.get(call.collective, rows)
    return (rows + result) * math.prod(call.shape[1:]) * numpy_dtype(call.dtype).itemsize


def group_name(group_spec: GroupSpec, dims: ParallelDims) -> str:
    """Return a process group's name for the report, without the axes of size 1."""
    links = {dims.pp_neighbors(0): "pp's even links", dims.pp_neighbors(1): "pp's odd links"}
    links.setdefault(dims.pp_link(0, dims.pp - 1), "pp's link from the last stage to the first")
    if group_spec in links and group_spec.name == "pp" and dims.pp > 2:
        return links[group_spec]
    return str(
        GroupSpec(
            tuple(axis for axis in group_spec.axes if dims.degrees[axis] > 1) or group_spec.axes,
            group_spec.labels,
            group_spec.name,
        )
    )
