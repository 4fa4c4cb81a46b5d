"""bfloat16 attention on oneDNN's matmuls, for CPUs on which torch's fused kernel does not use oneDNN.

A score must not be rounded to bfloat16 before the exponential. oneDNN can apply a sigmoid to a matmul's float32
accumulator, and for very negative inputs the sigmoid equals the exponential. Each row of scores is therefore shifted so
that its maximum is at least `_DEPTH` below zero. The shift is stored in extra columns of Q, which are multiplied by
columns of ones in K. Only the attention probabilities are then rounded, as in FlashAttention.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from xsp.api.ops import Tensor
from xsp.layout.segments import Segments, blocks_of

_DEPTH = 16.0
"""This far below zero, the sigmoid is within 1e-7 of the exponential. bfloat16 has the range to hold such values."""
_MARGIN = 24.0
"""An additional shift for the forward pass, which only has an estimate of each row's maximum score."""
_USABLE_SUMS = math.exp(-64), math.exp(-8)
_MAX_GUESSES = 4
_ROWS, _KEYS = 768, 1024
"""The size of a block of scores that fits in the CPU cache."""
_MIN_MEAN_KEYS = 512
"""The mean is over queries, so that many short documents do not hide a long one."""
_SHIFT_COLUMNS = 4
"""The number of bfloat16 columns that add up to one float32 shift. Three are enough, but oneDNN multiplies pairs."""


class _KeyBlock(NamedTuple):
    """One block of the keys that a block of queries attends to."""

    rows: slice
    edge: slice
    """The columns that contain masked keys. `hidden` is the mask of these columns."""
    hidden: Tensor | None

    def hide(self, scores: Tensor, value: float) -> Tensor:
        if self.hidden is not None:
            scores.unflatten(0, (len(self.hidden), -1))[..., self.edge].masked_fill_(self.hidden, value)
        return scores


def is_suitable(q_THD: Tensor, segments: Segments, scale: float) -> bool:
    """Return whether this kernel is both accurate and faster than torch's for the input and the CPU.

    With AMX, torch's own kernel uses oneDNN, and on short documents it is as fast as this one. The scale is multiplied
    into Q, which is exact only for a power of two.
    """
    return bool(
        q_THD.dtype == torch.bfloat16
        and math.frexp(scale)[0] == 0.5
        and sum(len(queries) * (len(keys) - _MIN_MEAN_KEYS) for queries, keys in segments) >= 0
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
        and not torch.cpu._is_amx_tile_supported()
    )


def forward(q_THD: Tensor, k_SKD: Tensor, v_SKE: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    kv_heads, group = k_SKD.shape[1], q_THD.shape[1] // k_SKD.shape[1]
    scaled_THD, k_ones, v_KSE = q_THD * scale, _with_ones(k_SKD), _by_head(v_SKE, kv_heads)
    # Estimate each row's maximum by the score of its last key. This is never too high, and rarely far too low.
    last_TK1D = k_SKD[torch.from_numpy(segments.visible[1] - 1)].unsqueeze(2)
    guess_TH = (scaled_THD.unflatten(1, (kv_heads, group)).float() * last_TK1D).sum(3).flatten(1)
    shift_KR = _by_head(guess_TH, kv_heads) + _DEPTH + _MARGIN
    q_KRD, total_KR = _with_shift(_by_head(scaled_THD, kv_heads), -shift_KR), torch.empty_like(shift_KR)
    out_KRE = shift_KR.new_empty((*shift_KR.shape, v_SKE.shape[2]))
    for rows, blocks in _blocks(segments, len(q_THD), group):
        for head, (q, k, v) in enumerate(zip(q_KRD[:, rows], k_ones, v_KSE, strict=True)):
            for _ in range(_MAX_GUESSES):
                out_KRE[head, rows], total_KR[head, rows] = _weighted(q, k, v, blocks)
                least, most = total_KR[head, rows].aminmax()
                if not (least < _USABLE_SUMS[0] or most > _USABLE_SUMS[1]):
                    break
                # Move each row's shift to its maximum. The excess is rounded, so a huge one needs another iteration.
                excess = torch.stack([keys.hide(q @ k[keys.rows].T, -math.inf).amax(1) for keys in blocks]).amax(0)
                shift_KR[head, rows] += excess.float() + _DEPTH + _MARGIN
                q[:, -_SHIFT_COLUMNS:] = _split_into_bfloat16(-shift_KR[head, rows])
    out_KRE /= total_KR.unsqueeze(2)
    return _by_token(out_KRE, group, q_THD.dtype), _by_token(shift_KR + total_KR.log(), group, torch.float32)


def _weighted(shifted_q: Tensor, k_ones: Tensor, v: Tensor, blocks: list[_KeyBlock]) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the values, and the sum of the weights."""
    out = total = 0.0
    for keys in blocks:
        p = _weights(shifted_q, k_ones, keys)
        out, total = (p @ v[keys.rows]).float() + out, p.sum(1, dtype=torch.float32) + total
    return out, total


def backward(
    dout_THE: Tensor,
    q_THD: Tensor,
    k_SKD: Tensor,
    v_SKE: Tensor,
    out_THE: Tensor,
    lse_TH: Tensor,
    segments: Segments,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kv_heads, group = k_SKD.shape[1], q_THD.shape[1] // k_SKD.shape[1]
    delta_TH = (dout_THE.float() * out_THE).sum(2)
    q_KRD, dout_KRE, k_KSD = (_by_head(x, kv_heads) for x in (q_THD * scale, dout_THE, k_SKD))
    shifted_q = _with_shift(q_KRD, -_by_head(lse_TH, kv_heads) - _DEPTH)
    shifted_dout = _with_shift(dout_KRE, -_by_head(delta_TH, kv_heads))
    k_ones, v_ones = _with_ones(k_SKD), _with_ones(v_SKE)
    dq, dk = torch.zeros_like(q_KRD, dtype=torch.float32), torch.zeros_like(k_KSD, dtype=torch.float32)
    dv = dk.new_zeros((*dk.shape[:2], v_SKE.shape[2]))
    for rows, blocks in _blocks(segments, len(q_THD), group):
        for head in range(kv_heads):
            for keys in blocks:
                p = _weights(shifted_q[head, rows], k_ones[head], keys)
                dscores = (shifted_dout[head, rows] @ v_ones[head, keys.rows].T).mul_(p)
                dq[head, rows].add_(dscores @ k_KSD[head, keys.rows])
                dk[head, keys.rows].add_(dscores.T @ q_KRD[head, rows])
                dv[head, keys.rows].add_(p.T @ dout_KRE[head, rows])
    lift, dtype = math.exp(_DEPTH), q_THD.dtype
    return (
        _by_token(dq.mul_(lift * scale), group, dtype),
        _by_token(dk.mul_(lift), 1, dtype),
        _by_token(dv.mul_(lift), 1, dtype),
    )


def _weights(shifted_q: Tensor, k_ones: Tensor, keys: _KeyBlock) -> Tensor:
    return keys.hide(torch.ops.mkldnn._linear_pointwise(shifted_q, k_ones[keys.rows], None, "sigmoid", [], ""), 0.0)


def _blocks(segments: Segments, tokens: int, group: int) -> Iterator[tuple[slice, list[_KeyBlock]]]:
    """Yield the rows of each block of queries, with the key blocks that it attends to."""
    first, past = segments.visible
    for queries in blocks_of(range(tokens), min(max(_ROWS // group, 32), 256)):
        blocks = []
        for keys in blocks_of(segments.keys_of(queries), _KEYS):
            edge = keys if keys.start < first[queries[-1]] else keys[max(past[queries[0]] - keys.start, 0) :]
            hidden = segments.hidden(queries, edge) if edge else None
            mask = None if hidden is None else torch.from_numpy(hidden).unsqueeze(1)
            blocks.append(_KeyBlock(slice(keys.start, keys.stop), slice(edge.start - keys.start, None), mask))
        yield slice(queries.start * group, queries.stop * group), blocks


def _by_head(x: Tensor, kv_heads: int) -> Tensor:
    """Convert [tokens, heads, ...] to [KV heads, rows, ...], with a row per token and query head of the GQA group."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _by_token(x: Tensor, group: int, dtype: object) -> Tensor:
    return x.unflatten(1, (-1, group)).transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)


def _with_ones(x_SKD: Tensor) -> Tensor:
    return torch.nn.functional.pad(x_SKD.transpose(0, 1), (0, _SHIFT_COLUMNS), value=1.0).contiguous()


def _with_shift(x_KRD: Tensor, shift_KR: Tensor) -> Tensor:
    return torch.cat([x_KRD, _split_into_bfloat16(shift_KR)], 2)


def _split_into_bfloat16(x: Tensor) -> Tensor:
    terms = []
    for _ in range(_SHIFT_COLUMNS):
        terms.append(x.bfloat16())
        x = x - terms[-1]
    return torch.stack(terms, -1)
