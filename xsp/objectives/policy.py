"""Policy gradients on rollouts that another system has made: the clipped losses of PPO, GRPO and GSPO."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from xsp.api.ops import Ops, Tensor
from xsp.api.portable.pointwise import is_positive
from xsp.config.schema import NonNegative, Positive
from xsp.errors import InputError
from xsp.nn.head_outputs import HeadOutputs
from xsp.objectives.base import REFERENCE, Field, LossTerms, Objective, Scope, StepCounts

_ADVANTAGES, _OLD = "advantages", "old_log_probs"
_MAX_LOG_RATIO = 40.0
"""A larger ratio could overflow, and an infinite one times an advantage of 0 would be NaN."""


class Policy(Objective):
    """`grpo` and `gspo` are means over rollouts of a mean over tokens, and `ppo` is one mean over all tokens."""

    loss: Literal["grpo", "ppo", "gspo"] = "grpo"
    clip_low: Positive = 0.2
    clip_high: Positive | None = pydantic.Field(default=None, description="null for clip_low, or a number above 0")
    kl_weight: NonNegative = 0.0

    @property
    def fields(self) -> Mapping[str, Field]:
        reference = (
            {REFERENCE: Field(aliases=("ref_per_token_logps", "ref_log_prob"), per="token")} if self.kl_weight else {}
        )
        old = Field(aliases=("old_per_token_logps",), per="token")
        return {_ADVANTAGES: Field(aliases=("advantage",)), _OLD: old, **reference}

    @property
    def metrics(self) -> Sequence[str]:
        return ("clip_fraction", "ratio", *["kl"] * bool(self.kl_weight))

    def check(self, values: Mapping[str, NDArray[Any]], vocabulary: int) -> None:
        for name in values.keys() - {_ADVANTAGES}:
            if (largest := values[name].max(initial=0)) > 1e-3:
                raise InputError(f"{name!r} contains {largest:g}, but a log-probability cannot be above 0.")

    def denominator(self, counts: StepCounts) -> float:
        return counts.targets if self.loss == "ppo" else counts.examples

    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        ops, log_probs_T = head.ops, head.log_probs()
        lengths_T = np.maximum(head.target_counts, 1)[head.shard.documents]
        shares_T = head.mask / (1 if self.loss == "ppo" else lengths_T)

        def mean(values_T: Tensor) -> Tensor:
            """Weight each token by its share of the loss. For GSPO, also sum the shares of each rollout."""
            weighted_T = values_T * head.tensor(shares_T)
            return head.document_sums(weighted_T) if self.loss == "gspo" else weighted_T

        log_ratios_T, advantages_T = log_probs_T - head.tensor(head.field(_OLD)), head.field(_ADVANTAGES)
        ratios = _exp(ops, mean(log_ratios_T) if self.loss == "gspo" else log_ratios_T)
        # The smaller of the clipped and the plain term limits the ratio from one side, by the advantage's sign.
        gains, costs = (mean(head.tensor(np.maximum(sign * advantages_T, 0))) for sign in (1, -1))
        high, low = 1 + (self.clip_high or self.clip_low), 1 - self.clip_low
        losses = costs * _at_least(ops, ratios, low) + gains * _at_least(ops, -ratios, -high)
        shares = mean(head.tensor(head.mask))
        clipped = is_positive(ops, gains * (ratios - high)) + is_positive(ops, costs * (-ratios + low))
        metrics = {"clip_fraction": ops.sum(clipped * shares, 0), "ratio": ops.sum(ratios * shares, 0)}
        if self.kl_weight:
            gap_T = head.tensor(head.field(REFERENCE)) - log_probs_T
            metrics["kl"] = ops.sum(mean(_exp(ops, gap_T) - gap_T - 1.0), 0)
        total = ops.sum(losses, 0) + metrics["kl"] * self.kl_weight if self.kl_weight else ops.sum(losses, 0)
        return LossTerms(total, Scope.DOCUMENTS if self.loss == "gspo" else Scope.TOKENS, metrics)


def _at_least(ops: Ops, x: Tensor, floor: float) -> Tensor:
    # Adding 0 * x keeps a NaN, which `maximum` may drop.
    return ops.maximum(x, ops.zeros([], "float32") + floor) + x * 0.0


def _exp(ops: Ops, x: Tensor) -> Tensor:
    return ops.exp(-_at_least(ops, -x, -_MAX_LOG_RATIO))
