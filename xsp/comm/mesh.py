"""The mesh: a rank's parallel degrees, process groups and backend, like `DeviceMesh` or `parallel_state`."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from xsp.api.axes import Axes
from xsp.api.backend import Backend
from xsp.api.kernels import Kernels
from xsp.api.ops import Ops
from xsp.api.transport import Transport
from xsp.comm.flight_recorder import CommTimer, FlightRecorder
from xsp.comm.group import Group
from xsp.errors import CommError, InputError, XspError, unknown
from xsp.layout.dims import DP_SP, SP, TP, WORLD, GroupSpec, ParallelDims
from xsp.layout.shard import Shard
from xsp.layout.shard_dim import ShardDim

STORE = "the rendezvous store (hosted by rank 0 or its torchrun)"


class Channel(Enum):
    """A kind of traffic. Each kind has its own communicators, so that it never queues behind another kind."""

    ACTIVATIONS = "activations"
    WEIGHTS = "weights"
    PIPELINE = "pipeline"


def standard_groups(dims: ParallelDims) -> list[tuple[Channel, GroupSpec]]:
    """Return the process groups that every job needs, whatever its model."""
    return [
        *((Channel.ACTIVATIONS, group_spec) for group_spec in (SP, TP, dims.experts)),
        *((Channel.WEIGHTS, group_spec) for group_spec in (DP_SP, WORLD)),
        *((Channel.PIPELINE, dims.pp_neighbors(stage)) for stage in range(2)),
        *[(Channel.PIPELINE, dims.pp_link(0, dims.pp - 1))] * (dims.pp_chunks > 1),
    ]


@dataclass
class StoreAccess:
    """The state of a rank's connection to the rendezvous store, which its main thread and its watchdog both use."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    request_started: float | None = None
    """The monotonic time at which the unanswered request was sent, if there is one."""
    in_barrier: bool = False


@dataclass(frozen=True, eq=False)
class Mesh:
    """One rank's view of the job. It is immutable and is passed as an argument, so there is no global state."""

    backend: Backend = field(repr=False)
    dims: ParallelDims
    rank: int
    transport: Transport | None = field(repr=False)
    groups: Mapping[tuple[Channel, GroupSpec], Group] = field(repr=False)
    recorder: FlightRecorder = field(repr=False)
    comm_timer: CommTimer = field(repr=False)
    store_access: StoreAccess = field(default_factory=StoreAccess, repr=False)

    @classmethod
    def connect(cls, backend: Backend, dims: ParallelDims, transport: Transport | None) -> "Mesh":
        """Create a mesh with the standard process groups. `transport` is None in a single-process job."""
        rank = transport.rank if transport else 0
        return cls(backend, dims, rank, transport, {}, FlightRecorder(), CommTimer(backend.device)).including(
            standard_groups(dims)
        )

    def including(self, wanted: Iterable[tuple[Channel, GroupSpec]]) -> "Mesh":
        """Return a copy of this mesh with additional process groups. All ranks must pass them in the same order.

        Within a channel, specs that result in the same groups of ranks reuse one communicator.
        """
        groups, dims, rank = dict(self.groups), self.dims, self.rank
        communicators = {
            (channel, dims.groups(group_spec)): group.communicator for (channel, group_spec), group in groups.items()
        }
        for channel, group_spec in wanted:
            if (channel, group_spec) in groups:
                continue
            partition = dims.groups(group_spec)
            if (channel, partition) not in communicators:
                multi_rank = [ranks for ranks in partition if len(ranks) > 1]
                communicators[channel, partition] = (
                    self.transport.connect(multi_rank) if self.transport and multi_rank else None
                )
            members = next(ranks for ranks in partition if rank in ranks)
            groups[channel, group_spec] = Group(
                channel.value,
                str(group_spec),
                members,
                members.index(rank),
                self.ops,
                communicators[channel, partition],
                self.recorder,
                self.comm_timer,
                is_strict(),
            )
        return replace(self, groups=groups)

    def with_sp(self, degree: int) -> "Mesh":
        """Return the mesh of a micro-batch whose sp group has `degree` ranks. That group must exist."""
        group = replace(self.group(self.dims.sp_group(degree)), name=str(SP))
        return replace(self, dims=self.dims.with_sp(degree), groups={**self.groups, (Channel.ACTIVATIONS, SP): group})

    @property
    def ops(self) -> Ops:
        return self.backend.ops

    @property
    def kernels(self) -> Kernels:
        return self.backend.kernels

    @property
    def sent(self) -> Counter[str]:
        """The number of bytes that this rank has sent, by group name."""
        return self.recorder.sent

    @property
    def bytes_sent(self) -> int:
        return self.sent.total()

    def index(self, axis: str) -> int:
        """Return this rank's coordinate along a mesh axis, such as "dp" or "sp"."""
        return self.dims.index(axis, self.rank)

    def size(self, axis: str) -> int:
        """Return the number of ranks along a mesh axis."""
        if axis not in self.dims.degrees:
            raise unknown("mesh axis", axis, self.dims.degrees)
        return self.dims.degrees[axis]

    def local_count(self, units: ShardDim) -> int:
        """Return how many of the `units`, such as heads, this rank holds under tensor parallelism."""
        return len(units.local_units(self.dims.tp, self.index("tp")))

    def group(self, group_spec: GroupSpec, channel: Channel = Channel.ACTIVATIONS) -> Group:
        """Return this rank's process group. It must have been created at start-up."""
        if (group := self.groups.get((channel, group_spec))) is None:
            specs = (spec for kind, spec in self.groups if kind is channel and spec.axes)
            existing = ", ".join(dict.fromkeys(map(str, specs)))
            raise XspError(
                f"No process group over {group_spec} was created for {channel.value} at start-up. "
                f"The existing groups are: {existing}."
            )
        return group

    def axes(self, where: str, /, **sizes: int) -> Axes:
        """Return a shape checker for the layer `where`, with the given sizes of named axes."""
        return Axes(self.ops, where, self.dims.degrees, **sizes)

    def gather_numbers(self, values: Sequence[float]) -> NDArray[np.float64]:
        """All-gather a few host numbers from all ranks into a [ranks, values] array."""
        numbers = self.world.gather_numbers(values)
        for listener in self.recorder.listeners:
            listener.on_sync()
        return numbers

    @property
    def world(self) -> Group:
        """The process group of all ranks."""
        return self.group(WORLD, Channel.WEIGHTS)

    def store_add(self, key: str, amount: int) -> int:
        """Add to a counter in the rendezvous store (TCPStore), and return its new value. This is thread-safe."""
        assert self.transport is not None
        with self.store_access.lock:
            self.store_access.request_started = time.monotonic()
            try:
                return self.transport.store.add(key, amount)
            except (RuntimeError, OSError) as error:
                raise CommError(f"At {self.recorder.place}, {STORE} is unreachable, so the job has stopped.") from error
            finally:
                self.store_access.request_started = None

    def barrier(self) -> None:
        """Wait for all ranks without a time-out, for example after loading or saving. This polls the store."""
        if self.transport is None:
            return
        world = self.dims.world
        everyone, pause = -(-self.store_add("barrier", 1) // world) * world, 0.001
        self.store_access.in_barrier = True
        while self.store_add("barrier", 0) < everyone:
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)
        self.store_access.in_barrier = False
        # The store may run in rank 0's process, which must not exit while other ranks are still polling it.
        self.gather_numbers([0])

    def close(self) -> None:
        """Destroy the process groups. No collective can be called afterwards."""
        if self.transport is not None:
            self.transport.close()


MeshShard = Shard[Mesh]


def is_strict() -> bool:
    """Return whether XSP_CHECK=strict is set."""
    if (choice := os.environ.get("XSP_CHECK", "").strip()) not in ("", "strict"):
        raise unknown("XSP_CHECK", choice, ["strict"])
    return bool(choice)


def require_shard(shard: object, where: str) -> None:
    """Raise an `InputError` unless the argument of the public function `where` is a `Shard`."""
    if not isinstance(shard, Shard):
        raise InputError(
            f"{where}: shard must come from xsp.pack(documents).shard(mesh), but its type is {type(shard).__name__}."
        )
