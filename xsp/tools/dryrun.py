"""The dry run: one rank's real training step on meta tensors, with fake collectives.

It records the rank's collectives, memory and FLOPs, and needs torch but no GPU or NPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xsp.api.backend import Backend, Usage, Work
from xsp.api.discovery.registry import Registry
from xsp.api.fake import FakeTransport
from xsp.comm.dry_run_routing import PEER_TOKENS
from xsp.comm.flight_recorder import CollectiveRecord, Listener
from xsp.comm.mesh import Channel, Mesh
from xsp.config.schema import Config
from xsp.launch import Launch
from xsp.layout.dims import GroupSpec, ParallelDims
from xsp.layout.hardware import CPU, Hardware
from xsp.layout.pack import Pack
from xsp.layout.shard import MeshT, Shard
from xsp.nn.model import Model
from xsp.run.diagnostics import ACTIVATIONS, LOADING
from xsp.sequence.attention import AttentionWork
from xsp.train.trainer import Trainer

_META_BACKENDS = Registry(
    "backend",
    "xsp.backends",
    "backends",
    {
        "torch-cpu-shapes": "xsp_torch.meta:load",
        "torch-cuda-shapes": "xsp_torch.cuda_meta:load",
        "torch-npu-shapes": "xsp_npu.meta:load_torch",
        "mindspore-ascend-shapes": "xsp_npu.meta:load_mindspore",
        "portable-shapes": "xsp_torch.meta:load_portable",
    },
)


class CollectiveSpec(NamedTuple):
    """A collective call, described in enough detail to replay it on a real process group."""

    collective: str
    group_spec: GroupSpec
    channel: Channel
    shape: tuple[int, ...]
    """The shape of this rank's input buffer."""
    dtype: str
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()
    """For an all-to-all, `send` and `receive` are the numbers of rows to and from each rank of the group."""

    @classmethod
    def of(cls, entry: CollectiveRecord, group_spec: GroupSpec) -> "CollectiveSpec":
        return cls(
            entry.collective, group_spec, Channel(entry.channel), entry.shape, entry.dtype, entry.send, entry.receive
        )


class Phase(NamedTuple):
    """The measurements of one part of a step, such as a block's forward pass."""

    place: str
    batch: int
    """The index of the micro-batch."""
    memory: dict[str, int]
    """The peak bytes by kind of tensor. Whatever the optimizer did not own at the start counts as activations."""
    saved: int
    """The bytes of activations that are still allocated at the end of the phase."""
    work: Work
    collectives: list[CollectiveRecord]
    reported: list[object]
    """The work that layers reported to the flight recorder, such as attention plans."""


@dataclass(frozen=True)
class PeakMemory:
    """The most bytes of tensors that a rank holds at once, and the place in the step where that happens."""

    rank: int
    stage: int
    place: str
    total: int
    kinds: dict[str, int]
    """The bytes of weights, gradients, optimizer state and activations at the peak."""
    offloaded: int = 0
    """The most bytes that the rank has offloaded to host memory at any time."""


@dataclass(frozen=True, eq=False)
class MicrobatchWithPeers(Pack):
    """A micro-batch with the token counts of all ranks, which determine the sizes of the MoE all-to-all."""

    tokens_of: Callable[[int], int] | None = None

    def shard(self, mesh: MeshT) -> Shard[MeshT]:
        shard = super().shard(mesh)
        shard.shared_cache[PEER_TOKENS] = self.tokens_of
        return shard


@dataclass
class DryRun(Listener):
    """Runs and measures one rank's step on meta tensors. If `run` raises, `mesh.recorder.place` says where."""

    mesh: Mesh
    phases: list[Phase] = field(default_factory=list)
    teacher_bytes: int = 0
    checkpoint_bytes: int = 0
    """The size of this rank's part of a checkpoint."""
    _usage: Usage = field(default_factory=Usage)
    _trainer: Trainer | None = None
    _current: Phase = field(default_factory=lambda: Phase(LOADING, 0, {}, 0, Work(), [], []))

    @classmethod
    def of(cls, backend: Backend, dims: ParallelDims, rank: int) -> "DryRun":
        """Return a dry run of `rank` on a meta backend, ready for `run`."""
        transport = backend.join(Launch(rank, dims.world), 1.0)
        if isinstance(transport, FakeTransport):
            transport.sums_on_arrival = not backend.device.accelerator
        return cls(Mesh.connect(backend, dims, transport))

    def run(self, model: Model, config: Config, dtype: str, packs: Sequence[Pack]) -> "DryRun":
        """Run one training step on the micro-batches `packs`, and return this dry run."""
        self.mesh.recorder.listeners.append(self)
        with self.mesh.backend.device.metered(self._usage):
            self._trainer = Trainer(model, self.mesh, config, dtype, None)
            self.mesh, self.teacher_bytes = self._trainer.mesh, self._trainer.teacher_bytes
            self.checkpoint_bytes = 4 * sum(len(write.run) for write in self._trainer.optimizer.checkpoint_shards())
            self._trainer.step(packs, max(sum(pack.target_count for pack in packs), 1), config.optim.lr)
            self.on_scope("")
        self._trainer = None
        return self

    @property
    def collectives(self) -> list[CollectiveRecord]:
        return [entry for phase in self.phases for entry in phase.collectives]

    @property
    def peak(self) -> PeakMemory:
        phase = max(self.phases, key=lambda phase: sum(phase.memory.values()))
        stage, total = self.mesh.index("pp"), sum(phase.memory.values())
        return PeakMemory(self.mesh.rank, stage, phase.place, total, phase.memory, self._usage.host_peak)

    def on_collective(self, entry: CollectiveRecord) -> None:
        self._current.collectives.append(entry)

    def on_work(self, work: object) -> None:
        self._current.reported.append(work)
        if isinstance(work, AttentionWork):
            self._usage.work.attention_flops += work.flops(work.sp_index)

    def on_scope(self, place: str) -> None:
        usage, ended, state = self._usage, self._current, self._trainer.sizes() if self._trainer else {}
        before = ended.memory or state
        memory = before | {ACTIVATIONS: max(usage.peak - sum(before.values()), 0)}
        self.phases.append(ended._replace(memory=memory, saved=usage.live - sum(state.values()), work=usage.work))
        self._current = Phase(place, self.mesh.recorder.batch, state, 0, Work(), [], [])
        usage.peak, usage.work = usage.live, Work()


def meta_backend(hardware: Hardware = CPU, like: str = "torch-cpu") -> Backend:
    """Return a backend on the meta device that selects kernels as the backend named `like` does.

    If that backend has no meta variant, the result uses the portable kernels.
    """
    name = f"{like}-shapes" if f"{like}-shapes" in _META_BACKENDS.builtin else "portable-shapes"
    backend: Backend = _META_BACKENDS.load(name)(Launch())
    backend.device.hardware = hardware
    return backend


def dry_run_collectives(
    model: Model,
    config: Config,
    dims: ParallelDims,
    rank: int,
    dtype: str,
    packs: Sequence[Pack],
    hardware: Hardware = CPU,
) -> list[CollectiveSpec]:
    """Return the collectives that `rank` calls in one step on the micro-batches `packs`, in order."""
    dry_run = DryRun.of(meta_backend(hardware), dims, rank).run(model, config, dtype, packs)
    # Process groups with the same ranks share a communicator, so the first such group represents all of them.
    group_specs: dict[tuple[str, str, tuple[int, ...]], GroupSpec] = {}
    first: dict[tuple[Channel, tuple[tuple[int, ...], ...]], GroupSpec] = {}
    for (channel, group_spec), group in dry_run.mesh.groups.items():
        group_specs.setdefault(
            (channel.value, group.name, group.ranks), first.setdefault((channel, dims.groups(group_spec)), group_spec)
        )
    return [
        CollectiveSpec.of(entry, group_specs[entry.channel, entry.group, entry.ranks]) for entry in dry_run.collectives
    ]
