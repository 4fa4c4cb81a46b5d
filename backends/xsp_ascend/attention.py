"""Attention within the limits of CANN's FlashAttentionScore."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from xsp.api.kernels import Kernels
from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.padding import fused_width, widened
from xsp.layout.segments import Segments
from xsp_ascend.calls import MASK_SIZE, AttentionCall, SparseMode, band, batches
from xsp_ascend.statistics import Statistics

MOST_MINDSPORE_TOKENS = 2**19

_MOST_DOCUMENTS = 1024
_MOST_HEADS = 256
_WIDTH_STEP = 16
_WIDEST_HEAD = 512
"""MindSpore's limit. torch_npu documents 768, but one rule keeps the two backends on the same path."""


class _Batch(NamedTuple):
    queries: range
    keys: range
    call: AttentionCall
    statistics: Statistics


class AscendAttention(Kernels, ABC):
    operators: Mapping[str, str]
    """The framework's name for the operator of each kernel, by the name under which `used` lists that kernel."""
    most_tokens = 2**20
    """Queries, or keys, in one call."""

    def __init__(self, ops: Ops) -> None:
        super().__init__(ops)
        # Layers share their segments, so a pack's indices go to the device once.
        self._planned: WeakKeyDictionary[Segments, dict[tuple[int, float], list[_Batch]]] = WeakKeyDictionary()

    @abstractmethod
    def fused_attention(self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensors:
        """The output, softmax_max and softmax_sum, in CANN's default layout."""

    @abstractmethod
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
        """The gradients of Q, K and V."""

    def attention_forward(
        self, q_THD: Tensor, k_SKD: Tensor, v_SKE: Tensor, segments: Segments, scale: float
    ) -> tuple[Tensor, Tensor]:
        if not (width := self._fused_width(q_THD, v_SKE, segments)):
            return super().attention_forward(q_THD, k_SKD, v_SKE, segments, scale)
        self.ran("attention", self.operators["attention"])
        outs, lses = [], []
        for queries, keys, call, statistics in self._batches(segments, q_THD.shape[1], scale):
            (q,), (k, v) = self._cut(queries, width, q_THD), self._cut(keys, width, k_SKD, v_SKE)
            out, softmax_max, softmax_sum = self.fused_attention(q, k, v, call)
            outs.append(out)
            lses.append(statistics.decode(softmax_max, softmax_sum))
        return self._join(outs, v_SKE), self.ops.concat(lses)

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
        if not (width := self._fused_width(q_THD, v_SKE, segments)):
            return super().attention_backward(dout_THE, q_THD, k_SKD, v_SKE, out_THE, lse_TH, segments, scale)
        self.ran("attention_backward", self.operators["attention_backward"])
        grads = []
        for queries, keys, call, statistics in self._batches(segments, q_THD.shape[1], scale):
            dout, q, out = self._cut(queries, width, dout_THE, q_THD, out_THE)
            k, v = self._cut(keys, width, k_SKD, v_SKE)
            softmax_max, softmax_sum = statistics.encode(self.ops.narrow(lse_TH, 0, queries))
            grads.append(self.fused_attention_grad(dout, q, k, v, out, softmax_max, softmax_sum, call))
        dqs, dks, dvs = zip(*grads, strict=True)
        return self._join(dqs, q_THD), self._join(dks, k_SKD), self._join(dvs, v_SKE)

    def _fused_width(self, q: Tensor, v: Tensor, segments: Segments) -> int:
        return fused_width(self, q, v, _WIDTH_STEP, partial(self._obstacle, q, segments))

    def _obstacle(self, q: Tensor, segments: Segments, width: int) -> str:
        if self.ops.dtype(q) not in ("bfloat16", "float16"):
            return f"the fused operator is not used for {self.ops.dtype(q)}"
        if width > _WIDEST_HEAD:
            return f"CANN takes heads of width {_WIDEST_HEAD} at most"
        if q.shape[1] > _MOST_HEADS:
            return f"CANN takes {_MOST_HEADS} heads at most"
        if max(np.diff(segments.query_bounds).max(), np.diff(segments.key_bounds).max()) > self.most_tokens:
            return f"CANN takes documents of {self.most_tokens:,} tokens at most"
        return ""

    def _batches(self, segments: Segments, heads: int, scale: float) -> list[_Batch]:
        planned = self._planned.setdefault(segments, {})
        if (heads, scale) not in planned:
            cuts = batches(segments, _MOST_DOCUMENTS, self.most_tokens)
            planned[heads, scale] = [self._batch(*bounds, heads, scale, segments) for bounds in cuts]
        if len(planned[heads, scale]) > 1:
            limits = f"{_MOST_DOCUMENTS:,} documents or {self.most_tokens:,} tokens"
            self.explain("attention", f"a pack of more than {limits} is split into several calls")
        return planned[heads, scale]

    def _batch(self, queries: list[int], keys: list[int], heads: int, scale: float, segments: Segments) -> _Batch:
        mode, behind, ahead = band(segments)
        query_ends, key_ends = ([end - bounds[0] for end in bounds[1:]] for bounds in (queries, keys))
        mask = None if mode is SparseMode.FULL else self._mask
        call = AttentionCall(int(heads), float(scale), query_ends, key_ends, mask, int(mode), behind, ahead)
        statistics = Statistics(self.ops, query_ends, heads)
        return _Batch(range(queries[0], queries[-1]), range(keys[0], keys[-1]), call, statistics)

    @cached_property
    def _mask(self) -> Tensor:
        return self.ops.from_numpy(np.triu(np.ones((MASK_SIZE, MASK_SIZE), np.bool_), 1))

    def _cut(self, rows: range, width: int, *tensors: Tensor) -> list[Tensor]:
        return widened(self.ops, width, *(self.ops.narrow(x, 0, rows) for x in tensors))

    def _join(self, parts: Tensors, like: Tensor) -> Tensor:
        return self.ops.concat([self.ops.narrow(part, 2, range(like.shape[2])) for part in parts])
