"""The load-balancing loss of transformers' MoE models, for tokens that are spread over ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from xsp.api.ops import Tensor
from xsp.errors import InputError


def router_loss(
    logits: Sequence[Tensor], tokens: int, top_k: int, total: Callable[[Tensor], Tensor] = lambda x: x
) -> Tensor:
    """Return the contribution of the first `tokens` rows of each layer's router logits to the loss.

    The loss is the number of experts times the sum, over experts, of the share of rows that select the expert times its
    mean probability. As in transformers, the rows of all layers count together. `total` sums a tensor over the ranks.
    """
    experts = logits[0].shape[-1]
    probabilities, counts = (torch.zeros(experts, device=logits[0].device) for _ in range(2))
    for logits_TE in logits:
        probs_TE = logits_TE.reshape(-1, experts)[:tokens].softmax(-1)
        probabilities = probabilities + probs_TE.sum(0, dtype=torch.float32)
        chosen = probs_TE.topk(top_k).indices.flatten()
        counts.index_add_(0, chosen, counts.new_ones(len(chosen)))
    counts = total(counts)
    rows = (counts.sum() / top_k).clamp(min=1)
    return (counts / rows * (probabilities / rows)).sum() * experts


def router_loss_settings(base: Any, output: Any, tokens: int) -> tuple[float, int] | None:
    """Return the weight and the top-k of the auxiliary loss in a model's `output`, or None if it has no such loss."""
    if (own := getattr(output, "aux_loss", None)) is None or not torch.is_tensor(own):
        return None
    config = base.config.get_text_config()
    weight, top_k = (getattr(config, key, None) for key in ("router_aux_loss_coef", "num_experts_per_tok"))
    if (
        weight is None
        or not top_k
        or getattr(output, "z_loss", None) is not None
        or not torch.isclose(router_loss(output.router_logits, tokens, top_k), own.float(), rtol=1e-2)
    ):
        raise InputError(
            f"{type(base).__name__} does not support sequence parallelism with output_router_logits=True, because its "
            "auxiliary loss is not the usual load-balancing loss with router_aux_loss_coef. Set that key to False."
        )
    return float(weight), int(top_k)
