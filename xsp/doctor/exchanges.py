"""Attention's exchanges for a pack, under the job's settings and the device's own costs. They need no torch."""

from dataclasses import replace

from xsp.api.backend import Backend
from xsp.api.idle import IDLE_ATTENTION, IdleTransport
from xsp.api.kernels import Kernels
from xsp.comm.mesh import Mesh, MeshShard
from xsp.comm.record import Calls
from xsp.layout.grid import SEQUENCE, Grid
from xsp.layout.pack import Pack
from xsp.nn.delta_net import GatedDeltaNet
from xsp.nn.latent_attention import LatentAttention
from xsp.nn.model import Model
from xsp.nn.self_attention import SelfAttention
from xsp.sequence.attention import attend
from xsp.sequence.halo import Halo
from xsp.sequence.pieces import pieces_of
from xsp.sequence.relay import Relay
from xsp.train.rehearsal import Call


def attention_calls(model: Model, backend: Backend, grid: Grid, rank: int, dtype: str, pack: Pack) -> list[Call]:
    """Forward and backward of this stage's layers of each shape, on zeros. Nothing is sent and no score is computed."""
    if grid.sp == 1:
        return []
    transport = IdleTransport(backend.ops, rank, grid.world)
    mesh, heard = Mesh.connect(replace(backend, kernels=Kernels(backend.ops, IDLE_ATTENTION)), grid, transport), Calls()
    mesh.record.listeners.append(heard)
    shard = pack.shard(mesh)
    layers = (layer for block in model.stage(grid, grid.index("pp", rank)) for layer in block.members())
    kinds = SelfAttention, LatentAttention, GatedDeltaNet
    for layer in {layer.spec: layer for layer in layers if isinstance(layer, kinds)}.values():
        _exchange(layer, shard.joined, dtype)
    return [Call.of(entry, SEQUENCE) for entry in heard]


def _exchange(layer: SelfAttention | LatentAttention | GatedDeltaNet, shard: MeshShard, dtype: str) -> None:
    share = shard.mesh.share
    if isinstance(layer, SelfAttention):
        shapes = [(share(heads), layer.spec.dim) for heads in (layer.heads, layer.kv, layer.kv)]
        _attend(shapes, layer.spec.window, shard, dtype)
    elif isinstance(layer, LatentAttention):
        dim = layer.spec.plain_dim + layer.spec.turned_dim
        _attend([(share(layer.heads), width) for width in (dim, dim, layer.spec.value_dim)], None, shard, dtype)
    else:
        _pass_states(layer, shard, dtype)


def _attend(shapes: list[tuple[int, int]], window: int | None, shard: MeshShard, dtype: str) -> None:
    """`shapes` are those of a token's Q, K and V."""
    ops = shard.mesh.ops
    inputs = [ops.zeros([len(shard), *shape], dtype) for shape in shapes]
    outputs, pullback = ops.vjp(lambda q, k, v: [attend(q, k, v, shard, "attention", window=window)], inputs)
    pullback(outputs)


def _pass_states(layer: GatedDeltaNet, shard: MeshShard, dtype: str) -> None:
    mesh, spec, pieces = shard.mesh, layer.spec, pieces_of(shard.bounds, shard.owners)
    heads, dim, width = mesh.share(layer.values), spec.key_dim, spec.value_dim
    x_TC = mesh.ops.zeros([len(shard), 2 * mesh.share(layer.keys) * dim + heads * width], dtype)
    effects = dict.fromkeys(pieces, (mesh.ops.zeros([heads, dim, width], "float32"), None))
    for backward in (False, True):
        Halo(shard, spec.taps - 1, 1 if backward else -1).exchange(*[x_TC] * (1 + backward)).wait()
        Relay(mesh.group(SEQUENCE), pieces, backward=backward)(effects, heads, dim, width)
