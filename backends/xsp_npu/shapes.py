"""Both Ascend backends' kernels on shapes alone: the real limits and padding, around operators that compute nothing.

It needs torch, but neither torch_npu nor MindSpore.
"""

from types import MappingProxyType

import torch

from xsp.api.backend import Backend
from xsp.api.ops import Tensor, Tensors
from xsp.layout.launch import Launch
from xsp_ascend.attention import MOST_MINDSPORE_TOKENS
from xsp_ascend.calls import AttentionCall
from xsp_ascend.experts import BY_ROWS
from xsp_ascend.kernels import MINDSPORE_OPERATORS
from xsp_ascend.statistics import LANES
from xsp_npu.kernels import NpuKernels
from xsp_torch import shapes
from xsp_torch.meter import count_launch


def load_torch(launch: Launch) -> Backend:
    return shapes.load(launch, _Npu)


def load_mindspore(launch: Launch) -> Backend:
    return shapes.load(launch, _MindSpore)


def _launched(inputs: Tensors, *outputs: Tensor) -> Tensors:
    count_launch(*inputs, *outputs)
    return outputs


class _Npu(NpuKernels):
    def fused_attention(self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensors:
        count_launch()
        return [torch.empty_like(q), *(q.new_empty((*q.shape[:2], LANES), dtype=torch.float32) for _ in range(2))]

    def fused_attention_grad(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *forward: object) -> Tensors:
        count_launch()
        return [torch.empty_like(x) for x in (q, k, v)]

    def fused_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensors:
        return _launched([x, weight], torch.empty_like(x), x.new_empty((len(x), 1), dtype=torch.float32))

    def fused_rms_norm_grad(self, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Tensors:
        return _launched([dy, x, weight, rstd], torch.empty_like(x), torch.empty_like(weight))

    def fused_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _launched([x, cos, sin], torch.empty_like(x))[0]

    def fused_swiglu(self, gate_up: Tensor) -> Tensor:
        return _launched([gate_up], gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2)))[0]

    def fused_swiglu_grad(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        return _launched([dy, gate_up], torch.empty_like(gate_up))[0]

    def fused_grouped_matmul(self, a: Tensor, b: Tensor, ends: Tensor, group_type: int) -> Tensor:
        count_launch(matmul_flops=2 * a.numel() * b.shape[-1])
        return a.new_empty((*([] if group_type == BY_ROWS else [len(ends)]), len(a), b.shape[-1]))


class _MindSpore(_Npu):
    operators = MappingProxyType(MINDSPORE_OPERATORS)
    most_tokens = MOST_MINDSPORE_TOKENS
