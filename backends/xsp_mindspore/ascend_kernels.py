"""CANN's fused operators, as MindSpore binds them.

These are the primitives, not the functions of `mindspore.ops`: those give no attention statistics and no gradient
operators, and MindSpore has announced that it will change `rms_norm` and remove `rotary_position_embedding`.
"""

from functools import lru_cache
from typing import Any

from mindspore import mint
from mindspore.ops.auto_generate import gen_ops_prim as primitives

from xsp.api import fused_routing
from xsp.api.kernels import AdamStep
from xsp.api.ops import Tensor, Tensors
from xsp_ascend.attention import MOST_MINDSPORE_TOKENS
from xsp_ascend.calls import AttentionCall
from xsp_ascend.experts import AscendExperts
from xsp_ascend.kernels import MINDSPORE_OPERATORS


class MindSporeKernels(AscendExperts):
    operators = MINDSPORE_OPERATORS
    most_tokens = MOST_MINDSPORE_TOKENS

    def fused_attention(self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensors:
        attend = _primitive("FlashAttentionScore", **_settings(call))
        softmax_max, softmax_sum, _, out = attend(q, k, v, attn_mask=call.mask, **_lengths(call))
        return out, softmax_max, softmax_sum

    def fused_attention_grad(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        softmax_max: Tensor,
        softmax_sum: Tensor,
        call: AttentionCall,
    ) -> Tensors:
        differentiate = _primitive("FlashAttentionScoreGrad", **_settings(call))
        forward = {"softmax_max": softmax_max, "softmax_sum": softmax_sum, "attention_in": out}
        dq, dk, dv, _ = differentiate(q, k, v, dout, atten_mask=call.mask, **forward, **_lengths(call))
        return dq, dk, dv

    def fused_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensors:
        return tuple(_primitive("RmsNorm", epsilon=eps)(x, weight))

    def fused_rms_norm_grad(self, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Tensors:
        return tuple(_primitive("RmsNormGrad")(dy, x, rstd=rstd, gamma=weight))

    def fused_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _primitive("RotaryPositionEmbedding")(x, cos, sin, mode=0)

    def fused_swiglu(self, gate_up: Tensor) -> Tensor:
        return _primitive("Swiglu")(gate_up, dim=-1)

    def fused_swiglu_grad(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        return _primitive("SwigluGrad")(dy, gate_up, dim=-1)

    def fused_grouped_matmul(self, a: Tensor, b: Tensor, ends: Tensor, group_type: int) -> Tensor:
        return _primitive("GmmV2")([a], [b], group_list=ends, group_type=group_type, group_list_type=0)[0]

    def top_experts(self, scores_TE: Tensor, chosen: int, groups: int = 1, chosen_groups: int = 1) -> Tensor:
        self.ran("top_experts", self.operators["top_experts"])

        def best(x: Tensor, count: int) -> Tensors:
            # Where the operator ranks NaN is not documented.
            finite = mint.nan_to_num(self.ops.contiguous(x), fused_routing.LOWEST)
            return tuple(_primitive("TopkExt")(finite, int(count), dim=1))

        return fused_routing.top_experts(self.ops, best, scores_TE, chosen, groups, chosen_groups)

    def adamw(
        self, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes("adamw", weight, {}):
            return super().adamw(weight, grad, mean, square, step)
        weight, grad, mean, square = map(self.ops.contiguous, (weight, grad, mean, square))
        earlier_steps = self.ops.zeros([1], "float32") + float(step.count - 1)  # The operator counts from 0.
        numbers = map(float, (step.rate, *step.betas, step.weight_decay, step.eps))
        # It updates in place. Without AMSGrad it does not read its fourth tensor, but one must be there.
        _primitive("AdamW")(weight, mean, square, square, grad, earlier_steps, *numbers)
        return weight, mean, square


@lru_cache(maxsize=256)
def _primitive(name: str, **settings: Any) -> Any:
    """Making one takes longer than calling it."""
    return getattr(primitives, name)(**settings)


def _settings(call: AttentionCall) -> dict[str, Any]:
    """None is left out, because backward's defaults are not forward's: its band ends after 65,536 keys."""
    return {
        "head_num": call.heads,
        "keep_prob": 1.0,
        "scale_value": call.scale,
        "pre_tokens": call.pre_tokens,
        "next_tokens": call.next_tokens,
        "inner_precise": 0,
        "input_layout": "TND",
        "sparse_mode": call.sparse_mode,
    }


def _lengths(call: AttentionCall) -> dict[str, tuple[int, ...]]:
    return {"actual_seq_qlen": tuple(call.query_ends), "actual_seq_kvlen": tuple(call.key_ends)}
