"""The backend for dry runs. It runs one rank of any job on meta tensors, without memory for data or other ranks."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xsp.api.adapters import moe
from xsp.api.backend import Backend, Usage, Work
from xsp.api.fake import FAKE_ATTENTION, FakeTransport
from xsp.api.fused import PORTABLE, Fused, Table, chained
from xsp.api.kernels import Kernels
from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.transport import Pending
from xsp.errors import XspError
from xsp.launch import Launch
from xsp.layout.shard import Ints
from xsp_torch import delta_meta
from xsp_torch.device import TorchDevice
from xsp_torch.kernels import ADAMW, POINTWISE
from xsp_torch.meter import Meter, count_launch, count_work
from xsp_torch.ops import TorchOps


def load(launch: Launch, kernels_for: Callable[[Ops], Kernels] | None = None, ops: Ops | None = None) -> Backend:
    """Return a dry-run backend, by default with the kernels of torch-cpu.

    Portable kernels that would be slow to trace are replaced by stand-ins.
    """
    ops = ops or MetaOps("meta")
    kernels = (kernels_for(ops) if kernels_for else Kernels(ops, chained(POINTWISE, ADAMW))).trial()
    kernels.fused = chained(kernels.fused, FAKE_ATTENTION, _STAND_INS, delta_meta.table(ops))
    return Backend(
        "torch-shapes",
        ops,
        kernels,
        _MetaDevice(("bfloat16", "float32")),
        lambda launch, _: FakeTransport(ops, launch.rank, launch.world),
        {"torch": str(torch.__version__)},
    )


def load_portable(launch: Launch) -> Backend:
    return load(launch, Kernels)


class _MetaDevice(TorchDevice):
    """The meta device, which reports its allocations to a `Meter`."""

    _meter = Meter(Usage())

    def metered(self, usage: Usage) -> AbstractContextManager[object]:
        self._meter = Meter(usage)
        return self._meter

    def offload(self, x: Tensor) -> Callable[[], Pending[Tensor]]:
        if not self.accelerator:
            return super().offload(x)
        shape, dtype, size, usage = x.shape, x.dtype, x.nbytes, self._meter.usage

        def fetch() -> Pending[Tensor]:
            count_work(Work(offload_bytes=size))
            return Pending.ready(torch.empty(shape, dtype=dtype, device="meta"))

        usage.add_on_host(size)
        weakref.finalize(fetch, usage.add_on_host, -size).atexit = False
        return self.offload_again(x, fetch)

    def offload_again(self, x: Tensor, earlier: Callable[[], Pending[Tensor]]) -> Callable[[], Pending[Tensor]]:
        if not self.accelerator:
            return super().offload(x)
        count_work(Work(offload_bytes=x.nbytes))
        return earlier

    def release(self, x: Tensor) -> None:
        super().release(x)
        self._meter.count(x)

    def reallocate(self, x: Tensor, ops: Ops) -> None:
        super().reallocate(x, ops)
        self._meter.count(x)

    def refill(self, x: Tensor, values: Tensor) -> None:
        super().refill(x, values)
        self._meter.count(x)


class MetaOps(TorchOps):
    """Tensor operations on meta tensors, which have shapes but no data."""

    holds_values = False

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return self.zeros(array.shape, array.dtype.name)

    adopt = from_numpy

    def report(self, x: Tensor) -> NDArray[Any]:
        count_work(Work(host_syncs=1))
        return super().report(x)

    def to_numpy(self, x: Tensor) -> NDArray[Any]:
        raise XspError(
            "A tensor's values were read during a step. Meta tensors have no values, and on a GPU or NPU the read "
            "would wait for the device."
        )


def _count_experts(x_RC: Tensor, outputs: int, counts: Ints) -> None:
    count_work(Work(matmul_flops=2 * x_RC.numel() * outputs, launches=int(np.count_nonzero(counts))))


def _grouped_matmul(kernels: Kernels, x_RC: Tensor, weight_EOC: Tensor, counts: Ints) -> Tensor:
    moe.check_sizes(kernels.ops, x_RC, weight_EOC, counts)
    wanted, shape = kernels.ops.needs_grad(weight_EOC), x_RC.shape

    def matmul(x: Tensor, outputs: int) -> Tensor:
        _count_experts(x, outputs, counts)
        y = x.new_empty((len(x), outputs))
        count_launch(y, y)  # The experts' results are concatenated.
        return y

    def backward(saved: Tensors, grads: Tensors) -> Tensors:
        if wanted:
            _count_experts(grads[0], shape[1], counts)
        return [matmul(grads[0], shape[1]), torch.empty_like(saved[0]) if wanted else None]

    def forward(x: Tensor, weight: Tensor) -> tuple[Tensors, Tensors]:
        return [matmul(x, weight.shape[1])], [weight, x][: 1 + wanted]

    return kernels.ops.custom_vjp(forward, backward, x_RC, weight_EOC)[0]


_STAND_INS: Table = {
    "grouped_matmul": [Fused(PORTABLE, _grouped_matmul)],
    "grouped_weight_gradient": [
        Fused(PORTABLE, lambda _, out, dy, x, counts, add: _count_experts(x, dy.shape[1], counts))
    ],
}
"""These count all experts in one call. The portable kernels would make a call per expert."""
