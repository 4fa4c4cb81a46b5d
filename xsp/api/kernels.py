"""The contract of each kernel, and its portable (unfused) implementation on top of `Ops`.

To use fused operators, a backend passes a table of them to `Kernels`, or overrides methods in a subclass.

The suffix of a tensor's name lists its axes: T tokens, S keys, H query heads, K KV heads, D head dimension, E value
head dimension, C features, V vocabulary. In the delta rule, K is the heads of Q and K, H is the value heads, and N is
the saved states. In MoE kernels, E is the experts, K is the top-k, R is the routed rows, and O is the output features.
"""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from xsp.api.fused import METHODS, Table, kernel
from xsp.api.fused import PORTABLE as PORTABLE
from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.portable import attention, conv, moe, pointwise
from xsp.api.portable.cross_entropy import Combine, softmax_loss
from xsp.api.portable.delta_rule import ChunkedDeltaRule, DeltaInputs
from xsp.api.portable.moe import Permutation
from xsp.api.portable.pointwise import GLUSpec, QKVSpec
from xsp.errors import unknown
from xsp.layout.segments import Segments
from xsp.layout.shard import Ints

FALLBACK_SUFFIX = "so the portable kernel runs"
"""The end of every fallback message."""
COMPOUND = {
    "add_rms_norm",
    "adamw_update",
    "centred_rms_norm",
    "gated_rms_norm",
    "packed_swiglu",
    "qk_norm_rotary",
    "top_experts",
}
"""The kernels whose portable implementations call simpler kernels, which may themselves be fused."""


@dataclass(frozen=True)
class AdamStep:
    """The hyperparameters of one AdamW update, as `torch.optim.AdamW` defines them."""

    count: int
    """The optimizer's `step`, for bias correction. It is 1 in the first update."""
    rate: float
    """The learning rate, `lr`."""
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class Kernels:
    """The kernels of a backend. Sums and statistics are computed in float32, whatever the input dtype.

    Inputs may be non-contiguous, and may have zero rows unless a method says otherwise.
    """

    before_fused: Callable[[str, Sequence[object]], None] | None = None
    """If set, this receives a kernel's name and arguments before each call of a fused operator in the table."""

    def __init__(self, ops: Ops, fused: Table | None = None, *, logs: bool = True) -> None:
        self.ops, self.fused = ops, fused or {}
        for name in self.fused.keys() - METHODS.keys():
            raise unknown("kernel", name, METHODS)
        self.used: dict[str, set[str]] = {}
        """The implementations that have run for each kernel: `PORTABLE` or the names of fused operators."""
        self.explained: set[tuple[str, str]] = set()
        """The (kernel, choice) pairs that have been passed to `explain`."""
        self._logs = logs

    def trial(self) -> "Kernels":
        """Return a copy for self-checks. It logs nothing, and does not add to this object's `used`."""
        trial = copy.copy(self)
        trial.used, trial.explained, trial._logs, trial.before_fused = {}, set(), False, None
        return trial

    def has_own(self, kernel: str) -> bool:
        """Return whether the backend has its own implementation of `kernel`, in its table or as an override."""
        return self.overrides(kernel) or kernel in self.fused

    def overrides(self, kernel: str) -> bool:
        """Return whether the backend has replaced the method of `kernel`."""
        method = METHODS[kernel]
        return getattr(getattr(self, method), "__func__", None) is not getattr(Kernels, method)

    def fuses(self, kernel: str, *arguments: object) -> bool:
        """Return whether a fused operator in the table supports these arguments."""
        return any(not entry.unsupported_reason(self, *arguments) for entry in self.fused.get(kernel, ()))

    def ran(self, kernel: str, implementation: str = PORTABLE) -> None:
        """Record in `used` that `implementation` has run for `kernel`."""
        self.used.setdefault(kernel, set()).add(implementation)

    def explain(self, kernel: str, choice: str) -> None:
        """Warn once that input outside a fused operator's limits is split, padded or passed to the portable kernel."""
        if self._logs and (kernel, choice) not in self.explained:
            logging.getLogger("xsp").warning("xsp: %s: %s", kernel, choice)
        self.explained.add((kernel, choice))

    def fall_back(self, kernel: str, reason: str) -> None:
        """Warn once that the portable kernel runs, and why the fused operator cannot."""
        self.explain(kernel, f"{reason}, {FALLBACK_SUFFIX}")

    @kernel("attention")
    def attention_forward(
        self, q_THD: Tensor, k_SKD: Tensor, v_SKE: Tensor, segments: Segments, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Run varlen attention with GQA, and return the output [T, H, E] and the float32 log-sum-exp (LSE) [T, H].

        `segments` holds the `cu_seqlens` and the sliding window, and `scale` is the `softmax_scale`. This is not
        differentiable. T is never 0.
        """
        return attention.forward(self.ops, q_THD, k_SKD, v_SKE, segments, scale)

    @kernel("attention_backward")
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
        """Return the gradients of Q, K and V.

        The output and the log-sum-exp may have been computed over more keys than these, as in ring attention.
        """
        return attention.backward(self.ops, dout_THE, q_THD, k_SKD, v_SKE, out_THE, lse_TH, segments, scale)

    @kernel("merge_attention")
    def merge_attention(self, total_THE: Tensor, total_lse_TH: Tensor, out_THE: Tensor, lse_TH: Tensor) -> None:
        """Merge the output and log-sum-exp of another block of keys into the float32 totals, in place.

        This is the online-softmax update of ring attention. It is not differentiable.
        """
        ops = self.ops
        fraction_TH1 = ops.reshape(ops.sigmoid(lse_TH - total_lse_TH), [*lse_TH.shape, 1])
        ops.add_into(total_THE, (ops.cast(out_THE, "float32") - total_THE) * fraction_TH1)
        top_TH = ops.maximum(total_lse_TH, lse_TH)
        ops.copy_into(total_lse_TH, top_TH + ops.log(ops.exp(total_lse_TH - top_TH) + ops.exp(lse_TH - top_TH)))

    @kernel("delta_rule")
    def delta_forward(self, inputs: DeltaInputs, bounds: Ints, state_HDE: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the gated delta rule (Gated DeltaNet), like `chunk_gated_delta_rule`. It is not differentiable.

        Return the output [T, H, E], and float32 recurrent states [N, H, D, E] for `delta_backward`. `bounds` is
        `cu_seqlens`, and T is never 0. If `state_HDE` is None, each document starts from a zero state. Otherwise there
        is one document, and `state_HDE` is its `initial_state`. The last returned state is then the final state, and
        the output is float32. The kernel chooses which other states to save, but that choice must not depend on E.
        """
        return self._chunkwise.forward(inputs, bounds, state_HDE)

    @kernel("delta_rule_backward")
    def delta_backward(
        self, dout_THE: Tensor, inputs: DeltaInputs, bounds: Ints, states_NHDE: Tensor, dstate_HDE: Tensor | None
    ) -> DeltaInputs:
        """Return the gradients of the gated delta rule's inputs.

        `dstate_HDE` is the gradient of the final state, if the forward had an initial state and its final state is
        used. Otherwise it is None.
        """
        return self._chunkwise.backward(dout_THE, inputs, bounds, states_NHDE, dstate_HDE)

    @cached_property
    def _chunkwise(self) -> ChunkedDeltaRule:
        return ChunkedDeltaRule(self.ops)

    @kernel("conv_silu")
    def conv_silu_forward(self, x_TC: Tensor, taps_CW: Tensor, bounds: Ints) -> Tensor:
        """Apply a depthwise causal convolution and SiLU, like `causal_conv1d`. It is not differentiable.

        `taps_CW` is the weight, with kernel size W. Its last column multiplies the current token. `bounds` is
        `cu_seqlens`, and each document is padded with zeros on the left. T is never 0.
        """
        return conv.forward(self.ops, x_TC, taps_CW, bounds)

    @kernel("conv_silu_backward")
    def conv_silu_backward(
        self, dy_TC: Tensor, x_TC: Tensor, taps_CW: Tensor, bounds: Ints, learns: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradients of `x` and of the weight. The latter is float32, or None if `learns` is false."""
        return conv.backward(self.ops, dy_TC, x_TC, taps_CW, bounds, learns)

    @kernel("rms_norm")
    def rms_norm(self, x_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
        """Apply RMSNorm. It is differentiable, and saves only its inputs and one number per row for backward."""
        return pointwise.rms_norm(self.ops, x_TC, weight_C, eps)

    @kernel("centred_rms_norm")
    def centred_rms_norm(self, x_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
        """Apply a zero-centred RMSNorm, which multiplies by 1 + weight. The 1 is added in float32."""
        return pointwise.centred_rms_norm(self, x_TC, weight_C, eps)

    @kernel("add_rms_norm")
    def add_rms_norm(
        self, x_TC: Tensor, branch_TC: Tensor | None, weight_C: Tensor, eps: float, centred: bool
    ) -> tuple[Tensor, Tensor]:
        """Add the residual and apply RMSNorm: return the norm of `x + branch`, and that sum. It is differentiable.

        If `branch` is None, the sum is `x`. A fused backward still saves a pass in that case, because it adds the
        gradients of the two outputs. `centred` selects `centred_rms_norm`.
        """
        stream_TC = x_TC if branch_TC is None else x_TC + branch_TC
        return (self.centred_rms_norm if centred else self.rms_norm)(stream_TC, weight_C, eps), stream_TC

    @kernel("gated_rms_norm")
    def gated_rms_norm(self, x_TC: Tensor, gate_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
        """Return `silu(gate) * rms_norm(x)`. It is differentiable."""
        return self.swiglu(gate_TC, self.rms_norm(x_TC, weight_C, eps))

    @kernel("rotary")
    def rotary(self, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        """Apply RoPE in rotate-half form, which rotates each pair (d, d + D/2). It is differentiable in `x`.

        The two halves of each float32 table are equal, and all values are in [-1, 1].
        """
        return pointwise.rotary(self.ops, x_THD, cos_T1D, sin_T1D)

    @kernel("qk_norm_rotary")
    def qk_norm_rotary(
        self, qkv_TC: Tensor, norms: Tensors, cos_T1D: Tensor, sin_T1D: Tensor, spec: QKVSpec
    ) -> Tensors:
        """Split a fused QKV projection, and apply QK-norm and RoPE. It is differentiable.

        Return Q [T, H, D], K and V [T, K, D], and the gates [T, H, D] if `spec.gated`. `norms` is empty, or holds the
        RMSNorm weights [D] of Q and K. RoPE applies to the first elements of each head, as many as the tables are wide.
        V and the gates may be views only if the projection is saved for backward anyway.
        """
        return pointwise.qk_norm_rotary(self, qkv_TC, norms, cos_T1D, sin_T1D, spec)

    @kernel("swiglu")
    def swiglu(self, gate_TC: Tensor, up_TC: Tensor) -> Tensor:
        """Return `silu(gate) * up`. It is differentiable, and saves only its inputs for backward."""
        return pointwise.swiglu(self.ops, gate_TC, up_TC)

    @kernel("packed_swiglu")
    def packed_swiglu_forward(self, gate_up_TC: Tensor) -> Tensor:
        """Apply `swiglu` to the two halves of each row, where the gate comes first. It is not differentiable."""
        return self.swiglu(*pointwise.halves(self.ops, gate_up_TC))

    @kernel("packed_swiglu_backward")
    def packed_swiglu_backward(self, dy_TC: Tensor, gate_up_TC: Tensor, again: bool) -> tuple[Tensor, Tensor | None]:
        """Return the input's gradient. If `again`, also recompute the forward's output, which may overwrite `dy`."""
        (y_TC,), pullback = self.ops.vjp(lambda *xs: [self.swiglu(*xs)], pointwise.halves(self.ops, gate_up_TC))
        return self.ops.concat(pullback([dy_TC]), 1), y_TC if again else None

    @kernel("packed_glu")
    def packed_glu_forward(self, gate_up_TC: Tensor, spec: GLUSpec) -> Tensor:
        """Like `packed_swiglu_forward`, for other gated linear units, such as GeGLU and gpt-oss's clamped SwiGLU."""
        return pointwise.glu(self.ops, gate_up_TC, spec)

    @kernel("packed_glu_backward")
    def packed_glu_backward(
        self, dy_TC: Tensor, gate_up_TC: Tensor, spec: GLUSpec, again: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Like `packed_swiglu_backward`, for `packed_glu_forward`."""
        (y_TC,), pullback = self.ops.vjp(lambda x: [pointwise.glu(self.ops, x, spec)], [gate_up_TC])
        return pullback([dy_TC])[0], y_TC if again else None

    @kernel("choose_experts")
    def choose_experts(self, scores_TE: Tensor, chosen: int, groups: int = 1, chosen_groups: int = 1) -> Ints:
        """Run top-k routing on float32 scores, and return each token's expert indices [T, K] on the host.

        `chosen` is `top_k`, and the order of a token's experts is arbitrary. For group-limited routing, as in
        DeepSeek-V3, the experts form `groups` (`n_group`) equal groups. A group's score is the sum of its two highest
        scores, and only the best `chosen_groups` (`topk_group`) groups are eligible.

        A token's experts must be distinct even if scores are NaN. Ties must be broken deterministically, because the
        ranks of a tp group must route identically. This synchronizes the device.
        """
        return moe.choose(self.ops, scores_TE, chosen, groups, chosen_groups)

    @kernel("top_experts")
    def top_experts(self, scores_TE: Tensor, chosen: int, groups: int = 1, chosen_groups: int = 1) -> Tensor:
        """Run top-k routing like `choose_experts`, but return a contiguous int64 tensor on the device.

        A fused version needs no host sync.
        """
        return self.ops.from_numpy(self.choose_experts(scores_TE, chosen, groups, chosen_groups))

    @kernel("sort_by_expert")
    def sort_by_expert(self, choices_TK: Tensor, experts: int) -> Permutation:
        """Return the stable sort of the top-k expert indices of all tokens. A fused version needs no host sync."""
        return moe.sort_by_expert(self.ops, choices_TK, experts)

    @kernel("permute_tokens")
    def permute_tokens(self, x_TC: Tensor, permutation: Permutation) -> Tensor:
        """Copy each token once per selected expert, into rows that are sorted by expert. It is differentiable."""
        return moe.permute_tokens(self.ops, x_TC, permutation)

    @kernel("combine_tokens")
    def combine_tokens(self, rows_RC: Tensor, shares_TK: Tensor, permutation: Permutation) -> Tensor:
        """Unpermute the rows, and sum each token's rows with its float32 routing weights `shares_TK`.

        It is differentiable in the rows and in the routing weights.
        """
        return moe.combine_tokens(self.ops, rows_RC, shares_TK, permutation)

    @kernel("grouped_matmul")
    def grouped_matmul(self, x_RC: Tensor, weight_EOC: Tensor, counts: Ints) -> Tensor:
        """Run a grouped GEMM: apply each expert's weight to its consecutive rows, like `linear`. It is differentiable.

        `counts` is `tokens_per_expert`, and any count may be 0. The kernel must save the weight itself for backward and
        not a copy, because ZeRO-3 frees and refills the weight in between.
        """
        return moe.grouped_matmul(self.ops, x_RC, weight_EOC, counts)

    @kernel("grouped_weight_gradient")
    def grouped_weight_gradient(self, out_EOC: Tensor, dy_RO: Tensor, x_RC: Tensor, counts: Ints, add: bool) -> None:
        """Write the weight gradient of `grouped_matmul` into `out`, or accumulate it there if `add`.

        `out` is contiguous, and is float32 or has the inputs' dtype. An expert without rows has a zero gradient.
        """
        moe.grouped_weight_gradient(self.ops, out_EOC, dy_RO, x_RC, counts, add)

    @kernel("softmax_loss")
    def softmax_loss(self, logits_TV: Tensor, targets_T: Ints) -> tuple[Tensor, Tensor]:
        """Return each row's float32 cross-entropy loss, and the gradient of the logits. It is not differentiable.

        `targets_T` holds the labels. The gradient may overwrite the logits.
        """
        return softmax_loss(self.ops, logits_TV, targets_T)

    @kernel("parallel_softmax_loss")
    def parallel_softmax_loss(self, logits_TV: Tensor, targets_T: Ints, combine: Combine) -> tuple[Tensor, Tensor]:
        """Compute the vocabulary-parallel cross-entropy: `softmax_loss` on this rank's shard of the vocabulary.

        The labels are relative to the start of the shard, and a row whose label is outside the shard has a loss of 0.
        The kernel must call `combine` exactly once, because it is a collective.
        """
        return softmax_loss(self.ops, logits_TV, targets_T, combine)

    @kernel("adamw")
    def adamw(
        self, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one AdamW update, and return the new weight, `mean` (`exp_avg`) and `square` (`exp_avg_sq`).

        All tensors are flat and float32. The results may overwrite the inputs.
        """
        beta1, beta2 = step.betas
        mean = mean * beta1 + grad * (1 - beta1)
        square = square * beta2 + grad * grad * (1 - beta2)
        denominator = self.ops.sqrt(square) * (1 / math.sqrt(1 - beta2**step.count)) + step.eps
        change = mean / denominator * (step.rate / (1 - beta1**step.count))
        return weight * (1 - step.rate * step.weight_decay) - change, mean, square

    @kernel("adamw_update")
    def adamw_update(
        self, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep, scale: float, out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run `adamw` on `scale * grad`, where `scale` is the gradient clipping factor.

        `weight` is the float32 master weight. Its new value is also cast and written into `out`. `grad` may have a
        16-bit dtype, and may be overwritten.
        """
        grad = self.ops.cast(grad, "float32")
        weight, mean, square = self.adamw(weight, grad if scale == 1 else grad * scale, mean, square, step)
        self.ops.copy_into(out, weight)
        return weight, mean, square
