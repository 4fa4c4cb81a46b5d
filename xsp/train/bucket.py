"""A bucket: the gradient and the optimizer state of weights that are held together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xsp.api.kernels import AdamStep
from xsp.api.ops import Tensor, Tensors, numpy_dtype
from xsp.api.transport import Pending
from xsp.checkpoint.parts import MEAN, SQUARE, WEIGHT, Share
from xsp.comm.group import Group
from xsp.train.held import Held
from xsp.train.loading import Read, load_flat


@dataclass
class _State:
    """AdamW's float32 tensors for a run of elements that all decay, or all do not."""

    decays: bool
    master: Tensor
    mean: Tensor
    square: Tensor


class Bucket:
    """This rank updates its share of the weights. `replicas` in its stage, and `ties` in others, update the same."""

    def __init__(self, held: Held, read: Read, replicas: Group, ties: Group) -> None:
        self.held, self.replicas, self.ties = held, replicas, ties
        self._ops, self._shares = held.mesh.ops, held.shares
        self._sum: Tensor | None = None
        self.gradient: Tensor | None = None
        """The sum over ranks, for this rank's share."""

        decaying = sum(piece.size for piece in held.pieces if piece.parameter.decays)
        edge = min(max(decaying - held.own.start, 0), len(held.own))
        self._runs = {decays: run for decays, run in ((True, held.own[:edge]), (False, held.own[edge:])) if run}
        self._states = [
            _State(decays, master, *(self._ops.zeros(master.shape, "float32") for _ in range(2)))
            for decays, master in zip(self._runs, held.load(read, list(self._runs.values())), strict=True)
        ]

    def restore(self, mean: Read, square: Read) -> None:
        wanted = [(run, "float32") for run in self._runs.values()]
        for kind, read in {"mean": mean, "square": square}.items():
            for state, values in zip(self._states, load_flat(self._ops, self.held.pieces, read, wanted), strict=True):
                setattr(state, kind, values)

    def shares(self) -> list[Share]:
        """For a checkpoint. Of all ranks that have the same, one gives them."""

        def values(kind: str) -> NDArray[np.float32]:
            return np.concatenate([self._ops.to_numpy(getattr(state, kind)) for state in self._states])

        kinds = {} if self.replicas.index or self.ties.index else {WEIGHT: "master", MEAN: "mean", SQUARE: "square"}
        return [Share(kind, self.held.pieces, self.held.own, partial(values, of)) for kind, of in kinds.items()]

    def add(self, grads: Mapping[str, Tensor]) -> None:
        """Add one block's gradients from one micro-batch."""
        ops, held = self._ops, self.held
        parts = [ops.reshape(grads[piece.name], [piece.size]) for piece in held.pieces]
        flat = ops.concat(parts + ([ops.zeros([held.padding], held.dtype)] if held.padding else []))
        self._sum = flat if self._sum is None else ops.accumulate(ops.cast(self._sum, "float32"), flat)

    @property
    def gradient_size(self) -> int:
        """In bytes, of the terms that wait and of the sum that has arrived."""
        held = (x for x in (self._sum, self.gradient) if x is not None)
        return sum(x.shape[0] * numpy_dtype(self._ops.dtype(x)).itemsize for x in held)

    @property
    def travels_narrow(self) -> bool:
        """What has been added is one 16-bit term, which loses nothing by travelling so and being summed on arrival.

        That takes an all-to-all, and between nodes one would load the network more than a ring's reduce-scatter.
        """
        nodes = set(map(self.held.mesh.backend.device.hardware.node_of, self._shares.ranks))
        return self._shares.size > 1 and len(nodes) == 1 and self._ops.dtype(self._sum) != "float32"

    def start_sum(self) -> Pending[None]:
        """Sum what has been added over the ranks that have shares, and add this one's to `gradient`."""
        ops, group, narrow = self._ops, self._shares, self.travels_narrow
        own, self._sum = self._sum, None
        assert own is not None
        if narrow:
            sizes = [own.shape[0] // group.size] * group.size
            return group.all_to_all(own, sizes, sizes).then(lambda terms: self._take(ops.split(terms, sizes)))
        return group.reduce_scatter(ops.cast(own, "float32")).then(lambda term: self._take([term]))

    def start_joining(self, group: Group) -> Pending[None]:
        """Sum `gradient` over the `replicas` or the `ties`."""
        return group.all_reduce(self.gradient).then(lambda total: setattr(self, "gradient", total))

    def _take(self, terms: Tensors) -> None:
        ops = self._ops
        for term in terms:
            self.gradient = ops.cast(term, "float32") if self.gradient is None else ops.accumulate(self.gradient, term)

    def squared_norm(self) -> Tensor:
        """This rank's term of the gradient's squared norm. Over all ranks, each element counts once."""
        ops, gradient = self._ops, self.gradient
        assert gradient is not None
        return ops.zeros([], "float32") if self.replicas.index or self.ties.index else ops.sum(gradient * gradient, 0)

    def start_update(self, step: AdamStep, scale: float) -> Pending[None]:
        """Take one AdamW step along `scale` x the gradient, and share the new weights."""
        ops, gradient, self.gradient = self._ops, self.gradient, None
        grads = ops.split(gradient, [state.master.shape[0] for state in self._states])
        for state, grad in zip(self._states, grads, strict=True):
            state.master, state.mean, state.square = self.held.mesh.kernels.adamw(
                state.master,
                grad if scale == 1 else grad * scale,
                state.mean,
                state.square,
                step if state.decays else replace(step, weight_decay=0.0),
            )
        return self.held.start_setting(ops.concat([ops.cast(state.master, self.held.dtype) for state in self._states]))

    @property
    def master(self) -> Tensor:
        """The float32 weights of this rank's share."""
        return self._ops.concat([state.master for state in self._states])

    def gathered(self, share: Tensor) -> dict[str, Tensor]:
        """The whole bucket by parameter name, given a tensor for this rank's share."""
        return self.held.views(self._shares.all_gather(share).wait())
