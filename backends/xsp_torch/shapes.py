"""A device with shapes and no values: one rank of any job runs on it, with no memory and no other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray

from xsp.api import fused_routing, routing
from xsp.api.backend import Backend, Usage, Work
from xsp.api.chunkwise import SLAB, DeltaInputs
from xsp.api.idle import IdleAttention, IdleTransport
from xsp.api.kernels import Kernels
from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.transport import Pending
from xsp.errors import XspError
from xsp.layout.launch import Launch
from xsp.layout.shard import Ints
from xsp_torch.device import TorchDevice
from xsp_torch.kernels import TorchKernels
from xsp_torch.meter import Meter, count_launch, count_work
from xsp_torch.ops import TorchOps


def load(launch: Launch, kernels: Callable[[Ops], Kernels] | None = None) -> Backend:
    ops = _ShapeOps("meta")
    return Backend(
        "torch-shapes",
        ops,
        (kernels or _Cpu)(ops),
        _ShapeDevice(("bfloat16", "float32")),
        lambda launch, _: IdleTransport(ops, launch.rank, launch.world),
        {"torch": str(torch.__version__)},
    )


def load_portable(launch: Launch) -> Backend:
    return load(launch, ShapeKernels)


class _ShapeDevice(TorchDevice):
    _meter = Meter(Usage())

    def metered(self, usage: Usage) -> AbstractContextManager[object]:
        self._meter = Meter(usage)
        return self._meter

    def offload(self, x: Tensor) -> Callable[[], Pending[Tensor]]:
        if not self.accelerator:
            return super().offload(x)
        shape, dtype = x.shape, x.dtype
        return lambda: Pending.ready(torch.empty(shape, dtype=dtype, device="meta"))

    def release(self, x: Tensor) -> None:
        super().release(x)
        self._meter.count(x)

    def refill(self, x: Tensor, values: Tensor) -> None:
        super().refill(x, values)
        self._meter.count(x)


class _ShapeOps(TorchOps):
    holds_values = False

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return self.zeros(array.shape, array.dtype.name)

    def report(self, x: Tensor) -> NDArray[Any]:
        count_work(Work(host_syncs=1))
        return super().report(x)

    def to_numpy(self, x: Tensor) -> NDArray[Any]:
        raise XspError(
            "A tensor's values were read during a step. Shapes alone have none, and on a card the read would wait "
            "for the device."
        )


class ShapeKernels(IdleAttention):
    """Each at once, where the portable kernel's calls grow with the length or with the number of experts."""

    def delta_forward(self, inputs: DeltaInputs, bounds: Ints, state_HDE: Tensor | None) -> tuple[Tensor, Tensor]:
        self.ran("delta_rule")
        v, (tokens, heads, width) = inputs.v_THE, inputs.v_THE.shape
        states = v.new_empty((-(-tokens // SLAB) + 1, heads, inputs.k_TKD.shape[2], width), dtype=torch.float32)
        return v.new_empty(v.shape, dtype=v.dtype if state_HDE is None else torch.float32), states

    def delta_backward(
        self, dout_THE: Tensor, inputs: DeltaInputs, bounds: Ints, states_NHDE: Tensor, dstate_HDE: Tensor | None
    ) -> DeltaInputs:
        return DeltaInputs(*(x.new_empty(x.shape) for x in inputs))

    def explain(self, kernel: str, choice: str) -> None:
        """Noted but not logged, since no job is running."""
        self.explained.add((kernel, choice))

    def grouped_matmul(self, x_RC: Tensor, weight_EOC: Tensor, counts: Ints) -> Tensor:
        self.ran("grouped_matmul")
        fused_routing.check_sizes(self.ops, x_RC, weight_EOC, counts)
        wanted, shape = self.ops.needs_grad(weight_EOC), x_RC.shape
        flops = 2 * x_RC.numel() * weight_EOC.shape[1]

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensors, Tensors]:
            count_launch(matmul_flops=flops)
            return [x.new_empty((shape[0], weight.shape[1]))], [weight, x][: 1 + wanted]

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            for _ in range(1 + wanted):
                count_launch(matmul_flops=flops)
            return [grads[0].new_empty(shape), torch.empty_like(saved[0]) if wanted else None]

        return self.ops.custom_vjp(forward, backward, x_RC, weight_EOC)[0]


class EvenChoice(Kernels):
    """In place of a card's own choice of experts, which reads values."""

    def choose_experts(self, scores_TE: Tensor, chosen: int, groups: int = 1, chosen_groups: int = 1) -> Ints:
        return routing.even_choices(len(scores_TE), chosen, scores_TE.shape[1])


class _Cpu(TorchKernels, ShapeKernels):
    pass
