"""The kernels, each in a portable version written on `Ops`. A backend overrides those that it does faster.

Axes in tensor names: T tokens, S keys, H query heads, K KV heads, D head width, E value width, C features,
V vocabulary. In the delta rule K is the heads of Q and K, H those of the values, and N counts states.
Among experts E counts those, R is their rows and O their outputs.
"""

import copy
import logging
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xsp.api import blockwise, routing
from xsp.api.axes import Axes
from xsp.api.chunkwise import Chunkwise, DeltaInputs
from xsp.api.ops import Ops, Tensor, Tensors
from xsp.layout.segments import Segments
from xsp.layout.shard import Ints

PORTABLE = "portable"
DECLINED = "so the portable kernel runs"


@dataclass(frozen=True)
class AdamStep:
    """The numbers of one AdamW update, as torch defines it. `count` is 1 in the first."""

    count: int
    rate: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class Kernels:
    """Sums and statistics are float32 whatever the dtype of the inputs."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.used: dict[str, set[str]] = {}
        """For each kernel that has run, its implementations: `PORTABLE`, or the name of a fused operator."""
        self.explained: set[tuple[str, str]] = set()
        """Each kernel and choice that `explain` was given."""
        self._logs = True

    def trial(self) -> "Kernels":
        """The same kernels for a check: what they do there is not logged, and not counted in this one's `used`."""
        trial = copy.copy(self)
        trial.used, trial.explained, trial._logs = {}, set(), False
        return trial

    def ran(self, kernel: str, implementation: str = PORTABLE) -> None:
        self.used.setdefault(kernel, set()).add(implementation)

    def explain(self, kernel: str, choice: str) -> None:
        """Log, once, that input outside a fused operator's limits is split, padded or left to the portable kernel."""
        if self._logs and (kernel, choice) not in self.explained:
            logging.getLogger("xsp").warning("xsp: %s: %s", kernel, choice)
        self.explained.add((kernel, choice))

    def decline(self, kernel: str, obstacle: str) -> None:
        """`explain` what keeps the fused operator from running."""
        self.explain(kernel, f"{obstacle}, {DECLINED}")

    def attention_forward(
        self, q_THD: Tensor, k_SKD: Tensor, v_SKE: Tensor, segments: Segments, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The output [T, H, E] and the float32 log-sum-exp [T, H]. Not differentiable; T is never 0."""
        self.ran("attention")
        return blockwise.forward(self.ops, q_THD, k_SKD, v_SKE, segments, scale)

    def attention_backward(
        self,
        dout_THE: Tensor,
        q_THD: Tensor,
        k_SKD: Tensor,
        v_SKE: Tensor,
        out_THE: Tensor,
        lse_TH: Tensor,
        segments: Segments,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of Q, K and V. The output and log-sum-exp may cover more keys than these."""
        self.ran("attention_backward")
        return blockwise.backward(self.ops, dout_THE, q_THD, k_SKD, v_SKE, out_THE, lse_TH, segments, scale)

    def delta_forward(self, inputs: DeltaInputs, bounds: Ints, state_HDE: Tensor | None) -> tuple[Tensor, Tensor]:
        """The gated delta rule's output [T, H, E], and float32 states [N, H, D, E] for `delta_backward`.

        With no `state_HDE`, each document between `bounds` starts from zeros. With one there is a single document,
        which starts from it; the last of the states is then the one after the last token, and the output is float32.
        Which other tokens' states are kept is the kernel's choice, but it must not depend on E. Not differentiable;
        T is never 0.
        """
        self.ran("delta_rule")
        return self._chunkwise.forward(inputs, bounds, state_HDE)

    def delta_backward(
        self, dout_THE: Tensor, inputs: DeltaInputs, bounds: Ints, states_NHDE: Tensor, dstate_HDE: Tensor | None
    ) -> DeltaInputs:
        """The inputs' gradients, from the output's and, if a state was given and is passed on, the last state's."""
        self.ran("delta_rule_backward")
        return self._chunkwise.backward(dout_THE, inputs, bounds, states_NHDE, dstate_HDE)

    @cached_property
    def _chunkwise(self) -> Chunkwise:
        return Chunkwise(self.ops)

    def rms_norm(self, x_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
        """Differentiable. It keeps its input and one number a row."""
        self.ran("rms_norm")
        ops, dtype, width = self.ops, self.ops.dtype(x_TC), x_TC.shape[1]

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensors, Tensors]:
            wide = ops.cast(x, "float32")
            inverse = ops.rsqrt(ops.sum(wide * wide, 1, keep=True) / width + eps)
            return [ops.cast(wide * inverse, dtype) * weight], [x, weight, inverse]

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            x, weight, inverse, dy = (ops.cast(tensor, "float32") for tensor in (*saved, *grads))
            unit, dunit = x * inverse, dy * weight
            dx = (dunit - unit * (ops.sum(dunit * unit, 1, keep=True) / width)) * inverse
            return [ops.cast(dx, dtype), ops.cast(ops.sum(dy * unit, 0), dtype)]

        return ops.custom_vjp(forward, backward, x_TC, weight_C)[0]

    def rotary(self, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        """Turn each pair (d, d + D/2) by its angle. Differentiable in `x`.

        The float32 tables repeat after D/2, and lie within [-1, 1].
        """
        self.ran("rotary")
        ops, dtype, half = self.ops, self.ops.dtype(x_THD), x_THD.shape[2] // 2

        def turn(x: Tensor, sin: Tensor) -> Tensor:
            wide = ops.cast(x, "float32")
            first, second = ops.split(wide, [half, half], 2)
            return ops.cast(wide * cos_T1D + ops.concat([-second, first], 2) * sin, dtype)

        return ops.custom_vjp(lambda x: ([turn(x, sin_T1D)], []), lambda _, dy: [turn(dy[0], -sin_T1D)], x_THD)[0]

    def swiglu(self, gate_TC: Tensor, up_TC: Tensor) -> Tensor:
        """silu(gate) x up. Differentiable. It keeps only its inputs."""
        self.ran("swiglu")
        ops, dtype = self.ops, self.ops.dtype(gate_TC)

        def forward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            gate, up = (ops.cast(tensor, "float32") for tensor in inputs)
            return [ops.cast(gate * ops.sigmoid(gate) * up, dtype)], inputs

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            gate, up, dy = (ops.cast(tensor, "float32") for tensor in (*saved, *grads))
            opening = ops.sigmoid(gate)
            silu = gate * opening
            return [ops.cast(dy * up * (opening + silu - silu * opening), dtype), ops.cast(dy * silu, dtype)]

        return ops.custom_vjp(forward, backward, gate_TC, up_TC)[0]

    def choose_experts(self, scores_TE: Tensor, chosen: int, groups: int = 1, chosen_groups: int = 1) -> Ints:
        """For each token, in any order, its `chosen` best experts by float32 scores. This waits for the device.

        The experts lie in equal `groups`, each as good as the sum of its best two, and only the `chosen_groups` best
        ones count. Whatever the scores, NaN too, a token's experts are distinct. Ties are always broken in the same
        way, since the ranks of a tp group must route alike.
        """
        self.ran("choose_experts")
        return routing.choose(self.ops, scores_TE, chosen, groups, chosen_groups)

    def grouped_matmul(self, x_RC: Tensor, weight_EOC: Tensor, counts: Ints) -> Tensor:
        """`linear` of each expert's run of `counts` rows with its weight. Differentiable; any count may be 0.

        It keeps the weight that it was given and no copy, since that may be released and refilled before backward.
        """
        self.ran("grouped_matmul")
        return routing.grouped_matmul(self.ops, x_RC, weight_EOC, counts)

    def softmax_loss(self, logits_TV: Tensor, targets_T: Ints) -> tuple[Tensor, Tensor]:
        """Each row's float32 cross-entropy, and its gradient, which may overwrite the logits. Not differentiable."""
        self.ran("softmax_loss")
        ops = self.ops
        tokens, vocabulary = logits_TV.shape
        axes = Axes(ops, "softmax_loss", tokens=tokens, vocabulary=vocabulary)
        flat = "tokens vocabulary -> (tokens vocabulary)"
        chosen = ops.from_numpy(np.arange(tokens) * vocabulary + targets_T)
        wide_TV = ops.cast(logits_TV, "float32")
        p_TV = ops.softmax(wide_TV)
        # The likeliest token's probability never underflows, as the target's can, so the normaliser is read from it.
        loss_T = ops.max(wide_TV, 1) - ops.take(axes.reshape(wide_TV, flat), chosen) - ops.log(ops.max(p_TV, 1))
        grad = ops.index_add(axes.reshape(p_TV, flat), chosen, ops.zeros([tokens], "float32") - 1.0)
        return loss_T, ops.cast(axes.reshape(grad, "(tokens vocabulary) -> tokens vocabulary"), ops.dtype(logits_TV))

    def adamw(
        self, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new weight and its two moments, all flat and float32. It may overwrite the old ones."""
        self.ran("adamw")
        beta1, beta2 = step.betas
        mean = mean * beta1 + grad * (1 - beta1)
        square = square * beta2 + grad * grad * (1 - beta2)
        spread = self.ops.sqrt(square) * (1 / math.sqrt(1 - beta2**step.count)) + step.eps
        change = mean / spread * (step.rate / (1 - beta1**step.count))
        return weight * (1 - step.rate * step.weight_decay) - change, mean, square
