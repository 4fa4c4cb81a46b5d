"""Objectives on pairs of a chosen and a rejected response: DPO with its variants, and reward modelling."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
import pydantic

from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.portable.pointwise import is_positive, softplus
from xsp.config.schema import NonNegative, Positive
from xsp.nn.head_outputs import HeadOutputs
from xsp.objectives.base import REFERENCE, Field, LossTerms, Objective, Scope, StepCounts

ACCURACY = "rewards/accuracies"
_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/margins", ACCURACY)


class _PairObjective(Objective):
    pairs: ClassVar[bool] = True

    @property
    def metrics(self) -> Sequence[str]:
        return _METRICS

    def denominator(self, counts: StepCounts) -> float:
        return counts.examples


class DPO(_PairObjective):
    """Direct preference optimization. The losses and the metrics have TRL's names and definitions."""

    loss: Literal["sigmoid", "ipo", "sigmoid_norm", "simpo"] = "sigmoid"
    beta: Positive = 0.1
    simpo_gamma: NonNegative = 0.5
    sft_weight: NonNegative = 0.0

    @pydantic.model_validator(mode="after")
    def _margin_needs_simpo(self) -> "DPO":
        if self.loss != "simpo" and self.simpo_gamma != DPO.model_fields["simpo_gamma"].default:
            raise ValueError(f"objective.simpo_gamma has no effect with objective.loss={self.loss}. It needs simpo.")
        return self

    @property
    def uses_reference(self) -> bool:
        return self.loss != "simpo"

    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        ops, log_probs_D = head.ops, head.document_log_probs()
        ratios_D = log_probs_D - head.tensor(head.document_field(REFERENCE)) if self.uses_reference else log_probs_D
        scores_D = ratios_D if self.loss == "sigmoid" else ratios_D / head.tensor(np.maximum(head.target_counts, 1))
        chosen_P, rejected_P = _sides(ops, scores_D)
        if self.loss == "ipo":
            error_P = chosen_P - rejected_P - 1 / (2 * self.beta)
            losses_P = error_P * error_P
        else:
            losses_P = softplus(ops, (rejected_P - chosen_P) * self.beta + self.simpo_gamma * (self.loss == "simpo"))
        if self.sft_weight:  # This term is a mean over the step's chosen tokens.
            factor = self.sft_weight * counts.examples / max(counts.chosen_targets, 1)
            losses_P = losses_P - _sides(ops, log_probs_D)[0] * factor
        rewards_D = (ratios_D if self.uses_reference else scores_D) * self.beta
        return LossTerms(ops.sum(losses_P, 0), Scope.DOCUMENTS, _reward_metrics(ops, rewards_D))


class Reward(_PairObjective):
    """The Bradley-Terry loss of a score head. A record's `margin` is the gap that its scores should exceed."""

    head: ClassVar[str] = "score"

    center_weight: NonNegative = 0.0

    @property
    def fields(self) -> Mapping[str, Field]:
        return {"margin": Field(default=0.0, per="document")}

    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        ops, (chosen_P, rejected_P) = head.ops, _sides(head.ops, head.scores())
        losses_P = softplus(ops, rejected_P - chosen_P + head.tensor(head.document_field("margin")[::2]))
        centre_P = chosen_P + rejected_P
        total = ops.sum(losses_P + centre_P * centre_P * self.center_weight, 0)
        return LossTerms(total, Scope.DOCUMENTS, _reward_metrics(ops, head.scores()))


def _sides(ops: Ops, values_D: Tensor) -> Tensors:
    """Split a per-document tensor into the values of the chosen and of the rejected documents."""
    return [ops.take(values_D, ops.from_numpy(np.arange(side, values_D.shape[0], 2))) for side in (0, 1)]


def _reward_metrics(ops: Ops, rewards_D: Tensor) -> dict[str, Tensor]:
    chosen_P, rejected_P = _sides(ops, rewards_D)
    values = chosen_P, rejected_P, chosen_P - rejected_P, is_positive(ops, chosen_P - rejected_P)
    return {name: ops.sum(x, 0) for name, x in zip(_METRICS, values, strict=True)}
