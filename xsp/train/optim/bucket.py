"""A bucket: the gradient reduction and the AdamW state (master weights, exp_avg, exp_avg_sq) of one `FlatParam`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xsp.api.backend import Device
from xsp.api.kernels import AdamStep
from xsp.api.ops import Ops, Tensor, Tensors, numpy_dtype
from xsp.api.transport import Pending
from xsp.checkpoint.shards import EXP_AVG, EXP_AVG_SQ, WEIGHT, ShardWrite
from xsp.comm.group import Group
from xsp.train.optim.flat_param import FlatParam
from xsp.train.optim.loading import Read, load_flat

_MASTER = 0


class _AdamState:
    """AdamW's float32 master weights, exp_avg and exp_avg_sq, for a range of elements with the same weight decay.

    If `host` is a device, they stay in its host memory, and are copied to the device for each use.
    """

    def __init__(self, weight_decay: bool, tensors: Tensors, host: Device | None) -> None:
        self.weight_decay, self.size, self._host = weight_decay, tensors[0].shape[0], host
        self._fetches = [host.offload(x) if host else partial(Pending.ready, x) for x in tensors]

    def read(self, field: int) -> Tensor:
        return self._fetches[field]().wait()

    def write(self, tensors: Tensors) -> None:
        host, pairs = self._host, zip(tensors, self._fetches, strict=True)
        self._fetches = [host.offload_again(x, fetch) if host else partial(Pending.ready, x) for x, fetch in pairs]


def on_host(ops: Ops, tensors: Iterable[Tensor]) -> list[NDArray[np.float32]]:
    return list(map(ops.to_numpy, tensors))


class Bucket:
    """Reduces the gradients of a `FlatParam`, and updates this rank's shard of it.

    Other ranks may update the same shard: `replicas` in this pipeline stage, and `ties` in other stages that use a tied
    weight.
    """

    def __init__(
        self, flat_param: FlatParam, read: Read, moments: Sequence[Read], replicas: Group, ties: Group, offload: bool
    ) -> None:
        """`moments` reads exp_avg and exp_avg_sq from a checkpoint. If it is empty, both start at zero."""
        self.flat_param, self.replicas, self.ties = flat_param, replicas, ties
        self._ops, self._shard_group = flat_param.mesh.ops, flat_param.shard_group
        device, self._contributions = flat_param.mesh.backend.device, 0
        self._host = device if offload else None
        self._offloaded: tuple[Callable[[], Pending[Tensor]], Tensor] | None = None
        """The final gradient in host memory, and its `squared_norm`."""
        self.gradient: Tensor | None = None
        """This rank's shard of the reduced gradient. It is float32, unless it is a single 16-bit contribution."""

        decaying = sum(shard.size for shard in flat_param.param_shards if shard.parameter.weight_decay)
        local = flat_param.local_range
        edge = min(max(decaying - local.start, 0), len(local))
        runs = {weight_decay: run for weight_decay, run in ((True, local[:edge]), (False, local[edge:])) if run}
        masters, wanted = flat_param.load(read, list(runs.values())), [(run, "float32") for run in runs.values()]
        saved = [load_flat(self._ops, flat_param.layout, moment, wanted) for moment in moments]
        exp_avgs, exp_avg_sqs = saved or [[self._ops.zeros(x.shape, "float32") for x in masters] for _ in range(2)]
        self.state_size = 0 if offload and device.accelerator else 12 * len(local)
        """The bytes of the optimizer state that stay on the device."""
        self._states = [
            _AdamState(weight_decay, tensors, self._host)
            for weight_decay, *tensors in zip(runs, masters, exp_avgs, exp_avg_sqs, strict=True)
        ]

    def checkpoint_shards(self) -> list[ShardWrite]:
        """Return the state that this rank writes to a checkpoint. Only the first replica of a shard writes it."""

        def values(field: int) -> list[NDArray[np.float32]]:
            return on_host(self._ops, (state.read(field) for state in self._states))

        if self.replicas.index or self.ties.index:
            return []
        flat, dtypes = self.flat_param, {WEIGHT: self.flat_param.dtype}
        return [
            ShardWrite(kind, flat.layout, flat.local_range, partial(values, field), dtypes.get(kind, "float32"))
            for field, kind in enumerate((WEIGHT, EXP_AVG, EXP_AVG_SQ))
        ]

    def count_contribution(self) -> None:
        """Record that one block has written its gradients for one micro-batch."""
        self._contributions += 1

    def start_step(self, accumulates: bool) -> None:
        self.gradient, self._contributions, self.flat_param.grad_buffer.accumulates = None, 0, accumulates
        self.flat_param.grad_buffer.reset()
        self._offloaded = None

    @property
    def gradient_size(self) -> int:
        """The size in bytes of the unreduced gradient buffer and the reduced gradient."""
        tensors = (x for x in (self.flat_param.grad_buffer.values, self.gradient) if x is not None)
        return sum(x.shape[0] * numpy_dtype(self._ops.dtype(x)).itemsize for x in tensors)

    @property
    def reduces_in_16_bit(self) -> bool:
        """Whether the gradient is sent in 16 bits and summed in float32 by the receiver.

        This is exact if the buffer holds a single contribution for 16-bit weights. It needs an all-to-all, so it is
        used only within a node: across nodes it would load the network more than a ring reduce-scatter does.
        """
        nodes = set(map(self.flat_param.mesh.backend.device.hardware.node_of, self._shard_group.ranks))
        return (
            self._shard_group.size > 1
            and len(nodes) == 1
            and self._contributions == 1
            and self.flat_param.dtype != "float32"
        )

    def start_reduce_scatter(self) -> Pending[None]:
        """Start the reduce-scatter of the gradient buffer. This rank's shard of the sum is added to `gradient`."""
        ops, group, in_16_bit = self._ops, self._shard_group, self.reduces_in_16_bit
        main_grad, self._contributions = self.flat_param.grad_buffer.pop(), 0
        if in_16_bit:
            received = group.all_to_all_even(ops.cast(main_grad, self.flat_param.dtype))
            return received.then(
                lambda rows: self._accumulate(
                    ops.sum_rows(ops.reshape(rows, [group.size, len(self.flat_param.local_range)]))
                )
            )
        to_send = ops.cast(main_grad, "float32") if group.size > 1 else main_grad
        return group.reduce_scatter(to_send).then(self._accumulate)

    def start_all_reduce(self, group: Group) -> Pending[None]:
        """Start the all-reduce of `gradient` over `replicas` or `ties`."""
        if group.size == 1:
            return Pending.ready(None)
        self.gradient = self._ops.cast(self.gradient, "float32")
        return group.all_reduce(self.gradient).then(lambda total: setattr(self, "gradient", total))

    def _accumulate(self, reduced: Tensor) -> None:
        self.gradient = reduced if self.gradient is None else self._ops.accumulate(self.gradient, reduced)

    def offload_gradient(self) -> None:
        """Move the gradient to host memory after its last reduce-scatter, if no all-reduce follows."""
        if self._host and self.replicas.size == self.ties.size == 1:
            self._offloaded, self.gradient = (self._host.offload(self.gradient), self.squared_norm()), None

    def final_gradient(self) -> Tensor:
        return self._offloaded[0]().wait() if self._offloaded else self.gradient

    def squared_norm(self) -> Tensor:
        """Return this rank's partial sum of the squared gradient norm. Each element counts on exactly one rank."""
        if self._offloaded:
            return self._offloaded[1]
        ops = self._ops
        return ops.zeros([], "float32") if self.replicas.index or self.ties.index else ops.sum_squares(self.gradient)

    def update(self, step: AdamStep, scale: float) -> None:
        """Apply one AdamW step with the gradient multiplied by `scale`, and write the result to the weights' shard."""
        ops, flat_param, sizes = self._ops, self.flat_param, [state.size for state in self._states]
        grads, self.gradient, self._offloaded = ops.split(self.final_gradient(), sizes), None, None
        for state, grad, out in zip(self._states, grads, ops.split(flat_param.local_shard, sizes), strict=True):
            adam_step = step if state.weight_decay else replace(step, weight_decay=0.0)
            master, exp_avg, exp_avg_sq = map(state.read, range(3))
            state.write(flat_param.mesh.kernels.adamw_update(master, grad, exp_avg, exp_avg_sq, adam_step, scale, out))
        flat_param.mark_updated()

    @property
    def master(self) -> Tensor:
        """The float32 master weights of this rank's shard."""
        return self._ops.concat([state.read(_MASTER) for state in self._states])

    def gathered(self, local_shard: Tensor) -> dict[str, Tensor]:
        """All-gather a tensor that is sharded like the weights, and return float32 views of it by parameter name."""
        return self.flat_param.views(self._shard_group.all_gather(self._ops.cast(local_shard, "float32")).wait())
