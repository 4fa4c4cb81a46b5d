"""For where no step can be rehearsed: the calls of tp, ep, the pipeline and the weights, worked out from sizes."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from xsp.api.routing import even_choices
from xsp.comm.mesh import Lane
from xsp.config.schema import Config
from xsp.layout.grid import TENSOR, Grid, Seat, Team
from xsp.layout.pack import Pack
from xsp.layout.shard import Shard
from xsp.nn.model import Model
from xsp.nn.router import Router, RoutingSpec
from xsp.train.rehearsal import Call
from xsp.train.sharding import Sharding


def estimated_calls(model: Model, config: Config, grid: Grid, rank: int, dtype: str, pack: Pack) -> list[Call]:
    """The large calls of this rank's stage, but for those over sp."""
    seat = Seat(grid, rank)
    shard, blocks = pack.shard(seat), model.stage(grid, grid.index("pp", rank))
    routings = dict.fromkeys(layer.spec for block in blocks for layer in block.members() if isinstance(layer, Router))
    calls = [
        *_over_tp(shard, model.width, dtype),
        *(call for routing in routings for call in _to_experts(routing, shard, model.width, dtype)),
        *_between_stages(shard, model.width, dtype),
        *_of_weights(model, Sharding.of(config.parallel, grid), seat, dtype),
    ]
    return [call for call in calls if len(seat.members(call.team)) > 1]


def _over_tp(shard: Shard[Seat], width: int, dtype: str) -> Iterator[Call]:
    if not shard.portions:
        yield Call("all_reduce", TENSOR, Lane.ACTIVATIONS, (len(shard), width), dtype)
    elif most := max(shard.portion_sizes):
        yield Call("all_gather", TENSOR, Lane.ACTIVATIONS, (most, width), dtype)
        yield Call("reduce_scatter", TENSOR, Lane.ACTIVATIONS, (most * shard.mesh.grid.tp, width), dtype)


def _to_experts(routing: RoutingSpec, shard: Shard[Seat], width: int, dtype: str) -> Iterator[Call]:
    """There and back, if all members have their part of a pack like this one, and route evenly."""
    (grid, rank), members = shard.mesh, shard.mesh.members(shard.mesh.grid.experts)
    tokens = (sum(map(len, shard.owners[grid.index("sp", member)])) for member in members)
    holders = (even_choices(n, routing.chosen, routing.experts) // (routing.experts // grid.ep) for n in tokens)
    rows = np.stack([np.bincount(own.ravel(), minlength=grid.ep) for own in holders])
    out, back = (tuple(counts[members.index(rank)].tolist()) for counts in (rows, rows.T))
    for send, receive in ((out, back), (back, out)):
        yield Call("all_to_all", grid.experts, Lane.ACTIVATIONS, (sum(send), width), dtype, send, receive)


def _between_stages(shard: Shard[Seat], width: int, dtype: str) -> Iterator[Call]:
    """Over each of its links: activations to the later stage, then their gradient back."""
    grid, stage = shard.mesh.grid, shard.mesh.grid.index("pp", shard.mesh.rank)
    for earlier in range(max(stage - 1, 0), min(stage + 1, grid.pp - 1)):
        across = (0, len(shard)) if stage == earlier else (len(shard), 0)
        for sender in (earlier, earlier + 1):
            send, receive = (across, (0, 0)) if stage == sender else ((0, 0), across)
            yield Call("send_recv", grid.link(earlier), Lane.PIPELINE, (sum(send), width), dtype, send, receive)


def _of_weights(model: Model, sharding: Sharding, seat: Seat, dtype: str) -> Iterator[Call]:
    """The sums and gathers of each set of weights that the optimizer holds together."""
    grid, stages = seat.grid, model.stages(seat.grid)
    users: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for block in model.stage(grid, grid.index("pp", seat.rank)):
        for parameter in block.parameters:
            users[parameter.name] += (block.name,)
    sizes: Counter[tuple[tuple[str, ...], tuple[int, ...], Team, bool]] = Counter()
    for name, blocks in users.items():
        piece = model.parameters[name].piece(*seat)
        if piece.parameter.trains or (sharding.zero == 3 and not piece.parameter.exact):
            sizes[blocks, stages[name], piece.team, piece.parameter.trains] += piece.size
    for (_, tied, team, trains), size in sizes.items():
        shares, replicas = sharding.teams(team, grid)
        ranks = len(seat.members(shares))
        share = -(-size // ranks)
        yield Call("all_gather", shares, Lane.WEIGHTS, (share,), dtype)
        if trains:
            yield Call("reduce_scatter", shares, Lane.WEIGHTS, (share * ranks,), "float32")
            for others in (replicas, grid.among(tied)):
                yield Call("all_reduce", others, Lane.WEIGHTS, (share,), "float32")
