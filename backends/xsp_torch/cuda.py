"""The backend torch-cuda: the FlashAttention that ships inside torch, and NCCL."""

import os
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from xsp.api.backend import Backend, NoDeviceError
from xsp.api.fused import chained
from xsp.api.kernels import Kernels
from xsp.api.ops import FLOATS, Ops, Tensor, Tensors
from xsp.api.padding import fused_width, widened
from xsp.layout.hardware import A100
from xsp.layout.launch import Launch
from xsp.layout.segments import Segments
from xsp_torch.device import CardOps, TorchCard, take_card
from xsp_torch.fla import fla_table
from xsp_torch.grouped import GroupedKernels
from xsp_torch.kernels import ADAMW, POINTWISE, ROUTING
from xsp_torch.transport import TorchTransport

_WIDTH_STEP = 8
_WIDEST_HEAD = 256


def load(launch: Launch) -> Backend:
    if not torch.cuda.is_available():
        why = "torch sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise NoDeviceError(f"The backend torch-cuda cannot run: {why}. XSP_BACKEND=torch-cpu needs none.")
    ops = CardOps(take_card("cuda", "GPU", launch))
    generation = torch.cuda.get_device_capability()[0]
    modern = generation >= 8  # FlashAttention and bfloat16 both came with the A100.
    versions = {
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }
    kernels = CudaKernels(ops, generation) if modern else Kernels(ops, chained(POINTWISE, ADAMW))
    device = _CudaDevice(("bfloat16", "float32") if modern else ("float32",), ops.device)
    return Backend("torch-cuda", ops, kernels, device, partial(TorchTransport.join, "nccl"), versions)


class _CudaDevice(TorchCard):
    kind = "cuda"
    hardware = A100
    activities = ("CPU", "CUDA")

    def make_deterministic(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().make_deterministic()


class CudaKernels(GroupedKernels):
    def __init__(self, ops: Ops, generation: int = 8) -> None:
        super().__init__(ops, chained(fla_table(), POINTWISE, ADAMW, ROUTING))
        self.generation = generation
        # Layers share their segments, so a pack's bounds go to the device once.
        self._known_lengths: WeakKeyDictionary[Segments, list[Any]] = WeakKeyDictionary()

    def attention_forward(
        self, q_THD: Tensor, k_SKD: Tensor, v_SKE: Tensor, segments: Segments, scale: float
    ) -> tuple[Tensor, Tensor]:
        if not (width := self._flash_width(q_THD, v_SKE)):
            return super().attention_forward(q_THD, k_SKD, v_SKE, segments, scale)
        self.ran("attention", "_flash_attention_forward")
        out, lse_HT, *_ = torch.ops.aten._flash_attention_forward(
            *widened(self.ops, width, q_THD, k_SKD, v_SKE),
            *self._lengths(segments),
            dropout_p=0.0,
            return_debug_mask=False,
            scale=scale,
            **_band(segments),
        )
        return out[..., : v_SKE.shape[2]], lse_HT.T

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
        if not (width := self._flash_width(q_THD, v_SKE)):
            return super().attention_backward(dout_THE, q_THD, k_SKD, v_SKE, out_THE, lse_TH, segments, scale)
        self.ran("attention_backward", "_flash_attention_backward")
        no_dropout = q_THD.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = torch.ops.aten._flash_attention_backward(
            *widened(self.ops, width, dout_THE, q_THD, k_SKD, v_SKE, out_THE),
            lse_TH.T.contiguous(),
            *self._lengths(segments),
            dropout_p=0.0,
            rng_state=no_dropout,
            unused=no_dropout,
            scale=scale,
            **_band(segments),
        )
        return dq[..., : q_THD.shape[2]], dk[..., : k_SKD.shape[2]], dv[..., : v_SKE.shape[2]]

    def rms_norm(self, x_TC: Tensor, weight_C: Tensor, eps: float) -> Tensor:
        # torch 2.8 has the forward's name, but for Apple's GPUs only and with other arguments.
        if not hasattr(torch.ops.aten, "_fused_rms_norm_backward"):
            return super().rms_norm(x_TC, weight_C, eps)
        if not x_TC.numel() or x_TC.dtype != weight_C.dtype or self.ops.dtype(x_TC) not in FLOATS:
            self.decline("rms_norm", "the input is empty or not of the weight's dtype")
            return super().rms_norm(x_TC, weight_C, eps)
        self.ran("rms_norm", "_fused_rms_norm")
        width = [x_TC.shape[1]]

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensors, Tensors]:
            y, rstd = torch.ops.aten._fused_rms_norm(x.contiguous(), width, weight.contiguous(), eps)
            return [y], [x, weight, rstd]

        def backward(saved: Tensors, grads: Tensors) -> Tensors:
            dy, x, weight, rstd = (tensor.contiguous() for tensor in (*grads, *saved))
            return list(torch.ops.aten._fused_rms_norm_backward(dy, x, width, rstd, weight, [True, True]))

        return self.ops.custom_vjp(forward, backward, x_TC, weight_C)[0]

    def _flash_width(self, q: Tensor, v: Tensor) -> int:
        return fused_width(self, q, v, _WIDTH_STEP, partial(_flash_obstacle, self.ops.dtype(q)))

    def _lengths(self, segments: Segments) -> list[Any]:
        """The bounds of queries and of keys, then a length that no run of each exceeds."""
        if segments not in self._known_lengths:
            both = segments.query_bounds, segments.key_bounds
            queries, keys = (int(np.diff(bounds).max()) for bounds in both)
            on_card = [self.ops.from_numpy(bounds.astype(np.int32)) for bounds in both]
            # FlashAttention caps how far a query sees ahead at the keys' length, too near if queries are more.
            self._known_lengths[segments] = [*on_card, queries, max(keys, queries)]
        return self._known_lengths[segments]


def _flash_obstacle(dtype: str, width: int) -> str:
    if dtype not in ("bfloat16", "float16"):
        return f"FlashAttention takes no {dtype}"
    return f"FlashAttention takes heads of width {_WIDEST_HEAD} at most" if width > _WIDEST_HEAD else ""


def _band(segments: Segments) -> dict[str, Any]:
    return {
        "is_causal": segments.ahead == 0,
        "window_size_left": -1 if segments.behind is None else segments.behind,
        "window_size_right": -1 if segments.ahead is None else segments.ahead,
    }
