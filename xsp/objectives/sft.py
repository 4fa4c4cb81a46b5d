"""Supervised fine-tuning and pretraining: the mean cross-entropy over all targets, with optional weights."""

from collections.abc import Mapping
from typing import ClassVar

from xsp.nn.head_outputs import HeadOutputs
from xsp.objectives.base import LOSS_WEIGHTS, WEIGHTS, Field, LossTerms, Objective, Scope, StepCounts


class SFT(Objective):
    """The sum of each target's cross-entropy times its weight, divided by the number of targets."""

    splits_documents: ClassVar[bool] = True

    @property
    def fields(self) -> Mapping[str, Field]:
        return WEIGHTS

    def denominator(self, counts: StepCounts) -> float:
        return counts.targets

    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        weights = head.field(LOSS_WEIGHTS) if LOSS_WEIGHTS in head.shard.pack_fields else None
        return LossTerms(head.logits.summed(head.logits.cross_entropy, head.loss_scale, weights), Scope.RANK)


DEFAULT = SFT()
