"""The kernels that torch does better than the portable ones on more than one of its devices."""

import torch
from torch.nn.functional import silu

from xsp.api import fused_routing
from xsp.api.kernels import AdamStep, Kernels
from xsp.api.ops import Tensor, Tensors
from xsp.layout.shard import Ints


class FusedAdamW(Kernels):
    def adamw(
        self, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not weight.numel():
            return weight, mean, square  # A rank may hold none of a bucket, and CANN's operator wants elements.
        self.ran("adamw", "_fused_adamw_")
        torch._fused_adamw_(
            [weight],
            [grad],
            [mean],
            [square],
            [],
            [weight.new_full((), step.count)],
            lr=float(step.rate),
            beta1=step.betas[0],
            beta2=step.betas[1],
            weight_decay=step.weight_decay,
            eps=step.eps,
            amsgrad=False,
            maximize=False,
        )
        return weight, mean, square


class SortedChoice(Kernels):
    """For a card, where the portable kernel would bring every score to the host."""

    def choose_experts(self, scores_TE: Tensor, chosen: int, groups: int = 1, chosen_groups: int = 1) -> Ints:
        self.ran("choose_experts", "sort")

        def best(x: Tensor, count: int) -> Tensors:
            # Not `topk`, which may break a tie differently on each call.
            ranking = x.nan_to_num(fused_routing.LOWEST).sort(dim=1, descending=True, stable=True)
            return [part[:, :count] for part in ranking]

        return fused_routing.choose(self.ops, best, scores_TE.detach(), chosen, groups, chosen_groups)


class TorchKernels(FusedAdamW):
    def rotary(self, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        """The portable kernel's arithmetic in place, with half of its passes over memory."""
        self.ran("rotary", "addcmul")

        def turn(x: Tensor, way: float) -> Tensor:
            wide = x.float()
            turned, sin = wide * cos_T1D, sin_T1D.chunk(2, 2)[0]
            for half, other, sign in zip(turned.chunk(2, 2), wide.chunk(2, 2)[::-1], (-way, way), strict=True):
                half.addcmul_(other, sin, value=sign)
            return turned.to(x.dtype)

        return self.ops.custom_vjp(lambda x: ([turn(x, 1.0)], []), lambda _, dy: [turn(dy[0], -1.0)], x_THD)[0]

    def swiglu(self, gate_TC: Tensor, up_TC: Tensor) -> Tensor:
        self.ran("swiglu", "silu")

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            (gate, up), (dy,) = saved, grads
            return [torch.ops.aten.silu_backward(dy * up, gate), silu(gate).mul_(dy)]

        return self.ops.custom_vjp(lambda gate, up: ([silu(gate).mul_(up)], [gate, up]), backward, gate_TC, up_TC)[0]
