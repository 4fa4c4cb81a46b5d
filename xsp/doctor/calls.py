"""Which collectives to try: a standard set on every group. Also their sizes and names."""

import math
from collections.abc import Callable, Iterator

from xsp.api.ops import numpy_dtype
from xsp.comm.mesh import Mesh, standard_groups
from xsp.layout.grid import Grid, Team
from xsp.train.rehearsal import Call

_WIDTH = 128
_CPU_ELEMENTS, _CARD_ELEMENTS = 1 << 18, 1 << 24
"""In one standard call: enough that a card's bandwidth shows, and not its latency."""

_SHARES: dict[str, Callable[[int, int], float]] = {
    "even": lambda source, target: 1,
    "uneven": lambda source, target: (1 + (source + 2 * target) % 5) / 5,
    "one-rank-idle": lambda source, target: 0 if 0 in (source, target) else 1,
    "empty": lambda source, target: 0,
}
"""How much of an equal share of an all-to-all goes from one member to another."""


def standard_calls(mesh: Mesh) -> Iterator[tuple[str, Call]]:
    """Each kind of collective on each communicator, with its name. Sums are float32, as in training.

    All ranks get the same names, even a rank that is alone in its group, as a middle stage is among the tied ones.
    """
    device, tried = mesh.backend.device, set()
    for lane, team in dict.fromkeys([*standard_groups(mesh.grid), *mesh.groups]):
        group = mesh.group(team, lane)
        division = lane, mesh.grid.groups(team)
        if len(division[1]) == mesh.grid.world or division in tried:
            continue
        tried.add(division)
        rows = max((_CARD_ELEMENTS if device.accelerator else _CPU_ELEMENTS) // (_WIDTH * group.size), 5)
        yield "all_reduce", Call("all_reduce", team, lane, (rows * group.size, _WIDTH), "float32")
        yield "reduce_scatter", Call("reduce_scatter", team, lane, (rows * group.size, _WIDTH), "float32")
        yield "all_gather", Call("all_gather", team, lane, (rows, _WIDTH), device.dtypes[0])
        for kind, share in _SHARES.items():
            send = tuple(int(rows * share(group.index, other)) for other in range(group.size))
            receive = tuple(int(rows * share(other, group.index)) for other in range(group.size))
            call = Call("all_to_all", team, lane, (sum(send), _WIDTH), device.dtypes[0], send, receive)
            yield f"{kind} all_to_all", call
        equal = (rows,) * group.size
        shape = (sum(equal), _WIDTH)
        yield "all_to_all_even", Call("all_to_all_even", team, lane, shape, device.dtypes[0], equal, equal)
        send, receive = (
            tuple(shape[0] * (other == (group.index + way) % group.size) for other in range(group.size))
            for way in (1, -1)
        )
        yield "send_recv", Call("send_recv", team, lane, shape, device.dtypes[0], send, receive)


def buffer_bytes(call: Call, members: int) -> int:
    """What the call takes and gives, together."""
    rows = call.shape[0] if call.shape else 1
    results = {"all_gather": rows * members, "reduce_scatter": rows // members}
    result = sum(call.receive) if call.send else results.get(call.collective, rows)
    return (rows + result) * math.prod(call.shape[1:]) * numpy_dtype(call.dtype).itemsize


def team_name(team: Team, grid: Grid) -> str:
    """Without the axes that have one rank."""
    links = {grid.link(0): "pp's even links", grid.link(1): "pp's odd links"}
    if team in links and team.name == "pp" and grid.pp > 2:
        return links[team]
    return str(Team(tuple(axis for axis in team.axes if grid.degrees[axis] > 1) or team.axes, team.labels, team.name))
