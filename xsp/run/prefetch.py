"""Reading the next step's packs and planning their attention in a background thread, while the device works."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from xsp.api.ops import numpy_dtype
from xsp.comm.flight_recorder import Listener
from xsp.comm.mesh import Mesh
from xsp.layout.pack import Pack
from xsp.layout.shard import MeshT, Shard
from xsp.nn.model import Model
from xsp.nn.workload import AttentionShape
from xsp.sequence.attention import plan_for
from xsp.sequence.planner.cost import HeadShape


@dataclass(frozen=True, eq=False)
class _PlannedPack(Pack):
    """A micro-batch that comes with its shard, in which the attention plans are already cached."""

    planned: dict[Any, Shard[Any]] = field(default_factory=dict)
    """The shard, by the mesh that it was made for."""

    def shard(self, mesh: MeshT) -> Shard[MeshT]:
        # The shard is given away, because the step caches device tensors in it, which must not outlive the step.
        return self.planned.pop(mesh) if mesh in self.planned else super().shard(mesh)


class Prefetcher(Listener):
    """Supplies a rank's micro-batches, and prepares those of the next step during the current one.

    `load` returns the micro-batches of a step, up to `last_step`. The background thread runs only `load`, Python and
    NumPy: no framework call and no collective. It exists only inside a `with` block.
    """

    def __init__(
        self, load: Callable[[int], Sequence[Pack]], last_step: int, model: Model, mesh: Mesh, dtype: str
    ) -> None:
        self._load, self._last_step, self._mesh = load, last_step, mesh
        self._attention = _attention_of(model, mesh, dtype)
        self._worker, self._closing = ThreadPoolExecutor(1, "xsp-prefetch"), threading.Event()
        self._upcoming: int | None = None
        self._started: dict[int, Future[list[Pack]]] = {}

    def __enter__(self) -> "Prefetcher":
        self._mesh.recorder.listeners.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._mesh.recorder.listeners.remove(self)
        self._closing.set()
        self._worker.shutdown(cancel_futures=True)
        self._started.clear()

    def take(self, step: int) -> list[Pack]:
        """Return the micro-batches of `step`. An error in preparing them is raised here, and never earlier."""
        started, self._started = self._started, {}
        self._upcoming = step + 1 if step < self._last_step else None
        return started[step].result() if step in started else self._prepare(step)

    def on_scope(self, place: str) -> None:
        # The thread competes for the GIL, which delays kernel launches. At the start of a step that would leave the
        # device idle, but by the first backward pass the device has kernels queued.
        if self._upcoming is not None and place.endswith("(backward)"):
            step, self._upcoming = self._upcoming, None
            self._started[step] = self._worker.submit(self._prepare, step)

    def _prepare(self, step: int) -> list[Pack]:
        return [self._plan(pack) for pack in self._load(step) if not self._closing.is_set()]

    def _plan(self, pack: Pack) -> Pack:
        shard = pack.shard(self._mesh)
        for shape, window in self._attention:
            plan_for(shard, shape, window=window).prepare()
        return _PlannedPack(**vars(pack), planned={self._mesh: shard})


def _attention_of(model: Model, mesh: Mesh, dtype: str) -> set[tuple[HeadShape, int | None]]:
    """Return the heads and the window of each kind of attention in this rank's pipeline stage."""
    shapes = (layer.attention_shape() for block in model.stage(mesh.dims, mesh.index("pp")) for layer in block.layers())
    itemsize = numpy_dtype(dtype).itemsize
    return {
        (HeadShape(mesh.local_count(s.heads), mesh.local_count(s.kv_heads), s.qk_dim, s.value_dim, itemsize), s.window)
        for s in shapes
        if isinstance(s, AttentionShape)
    }
