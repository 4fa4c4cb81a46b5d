"""xsp's entries in transformers' AttentionInterface and AttentionMaskInterface.

The entries hold no parallel layout. A model passes unknown keyword arguments down to its attention function, so each
forward call carries its own `Attend`. Under activation checkpointing, the recomputation receives the same `Attend`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

import xsp
from xsp.api.ops import Tensor
from xsp.comm.mesh import MeshShard
from xsp.errors import InputError
from xsp_torch.transformers.precision import autocast

NAME = "xsp"
"""The name of the attention implementation, and of the keyword argument that carries the `Attend`."""

SINKS = "s_aux"
"""The keyword argument in which a model passes its attention sinks."""

Attend = Callable[[Any, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]
"""Computes the attention output from the layer, Q, K and V as [tokens, heads, dim], the mask and the other arguments.
"""


class MaskSpec:
    """The arguments from which transformers would build a [tokens, tokens] attention mask."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.window = arguments, arguments.get("local_size")

    @cached_property
    def for_sdpa(self) -> Tensor | None:
        return AttentionMaskInterface()["sdpa"](**self.arguments)


def register() -> None:
    AttentionInterface.register(NAME, torch.compiler.disable(_attention))
    AttentionMaskInterface.register(NAME, _mask)


def inputs(ids: Tensor, positions: Tensor, attend: Attend) -> dict[str, Any]:
    """Return the arguments of a model's forward.

    The all-ones mask stops transformers from looking for document boundaries in the positions.
    """
    rows = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": torch.ones_like(ids)[None]}
    return {**rows, "use_cache": False, "return_dict": True, NAME: attend}


def across_ranks(shard: MeshShard) -> Attend:
    """Return the `Attend` that runs sequence-parallel attention. Rows beyond the shard are padding, and get zeros."""

    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: MaskSpec, options: dict[str, Any]) -> Tensor:
        if options.get("dropout"):
            raise InputError(
                f"{type(layer).__name__} uses attention dropout of {options['dropout']}, which xsp's "
                "attention does not support. Load the model with a rate of 0. "
                "The key is attention_dropout in most configs."
            )
        rows = len(q)
        q, k, v = (autocast(x[: len(shard)].to(v.dtype)) for x in (q, k, v))
        out = xsp.attention(q, k, v, shard, scale=options.get("scaling"), window=mask.window, sinks=options.get(SINKS))
        return shard.mesh.ops.pad(out, 0, rows)

    return attend


def _mask(**arguments: Any) -> Any:
    # More keys than queries means that a KV cache is in use, and `generate` may then treat the mask as a tensor.
    mask = MaskSpec(arguments)
    return mask if arguments.get("q_length", arguments["kv_length"]) == arguments["kv_length"] else mask.for_sdpa


def _attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    if attend := options.pop(NAME, None):
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        return attend(layer, q, k, v, attention_mask, options)[None].contiguous(), None
    if torch.is_grad_enabled():
        raise InputError(
            "This model, or one that shares its config object, is sequence-parallel, and a direct call would not "
            "split its tokens. Train through parallel.loss(parallel.batch(...)), or call it under torch.no_grad()."
        )
    mask = attention_mask.for_sdpa if isinstance(attention_mask, MaskSpec) else attention_mask
    if (sinks := options.get(SINKS)) is not None:
        return _sdpa_with_sinks(query, key, value, mask, sinks, options.get("scaling")), None
    return AttentionInterface()["sdpa"](layer, query, key, value, mask, **options)


def _sdpa_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor, scale: float | None
) -> Tensor:
    """Append a key of zeros whose mask value is the sink. transformers' own `sdpa` function would ignore the sinks."""
    batch, heads, queries, _ = q.shape
    if mask is None:  # This means what `is_causal` means to transformers.
        mask = q.new_ones(queries, k.shape[2], dtype=torch.bool).tril(0 if queries > 1 else k.shape[2])
    if mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    bias = [mask[..., : k.shape[2]], sinks.reshape(heads, 1, 1)]
    bias = [x.to(q.dtype).expand(batch, heads, queries, x.shape[-1]) for x in bias]
    k, v = (functional.pad(x, (0, 0, 0, 1)).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    return (
        functional.scaled_dot_product_attention(q, k, v, torch.cat(bias, -1), scale=scale).transpose(1, 2).contiguous()
    )
