"""torch_npu's calls of CANN's fused operators. Their limits are applied in `xsp_ascend`."""

from types import MappingProxyType
from typing import Any

import torch

from xsp.api.fused import chained
from xsp.api.ops import Ops, Tensor, Tensors
from xsp_ascend.calls import AttentionCall
from xsp_ascend.experts import AscendExperts
from xsp_torch.kernels import ADAMW, ROUTING


class NpuKernels(AscendExperts):
    def __init__(self, ops: Ops) -> None:
        super().__init__(ops)
        self.fused = chained(ADAMW, ROUTING)

    operators = MappingProxyType(
        {
            "attention": "npu_fusion_attention",
            "attention_backward": "npu_fusion_attention_grad",
            "rms_norm": "npu_rms_norm",
            "rotary": "npu_rotary_mul",
            "swiglu": "npu_swiglu",
            "grouped_matmul": "npu_grouped_matmul",
        }
    )

    def fused_attention(self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensors:
        return list(torch.ops.npu.npu_fusion_attention(q, k, v, scale=call.scale, **_keywords(call))[:3])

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
        grads = torch.ops.npu.npu_fusion_attention_grad(
            q,
            k,
            v,
            dout,
            softmax_max=softmax_max,
            softmax_sum=softmax_sum,
            attention_in=out,
            scale_value=call.scale,
            **_keywords(call),
        )
        return list(grads[:3])

    def fused_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensors:
        return list(torch.ops.npu.npu_rms_norm(x, weight, eps))

    def fused_rms_norm_grad(self, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Tensors:
        return list(torch.ops.npu.npu_rms_norm_backward(dy, x, weight, rstd))

    def fused_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.ops.npu.npu_rotary_mul(x, cos, sin)

    def fused_swiglu(self, gate_up: Tensor) -> Tensor:
        return torch.ops.npu.npu_swiglu(gate_up, 1)

    def fused_swiglu_grad(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        return torch.ops.npu.npu_swiglu_backward(dy, gate_up, 1)

    def fused_grouped_matmul(self, a: Tensor, b: Tensor, ends: Tensor, group_type: int) -> Tensor:
        # Split item 3 asks for one result, and list type 0 says that the list is cumulative.
        return torch.ops.npu.npu_grouped_matmul(
            [a], [b], group_list=ends, split_item=3, group_type=group_type, group_list_type=0
        )[0]


def _keywords(call: AttentionCall) -> dict[str, Any]:
    return {
        "head_num": call.heads,
        "input_layout": "TND",
        "atten_mask": call.mask,
        "pre_tockens": call.pre_tokens,  # The vendor's spelling.
        "next_tockens": call.next_tokens,
        "actual_seq_qlen": call.query_ends,
        "actual_seq_kvlen": call.key_ends,
        "sparse_mode": call.sparse_mode,
    }
