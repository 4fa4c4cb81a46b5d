"""An objective for xsp: the focal loss, which gives less weight to the tokens that the model already predicts."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import NonNegativeInt

from xsp.objectives import Field, HeadOutputs, LossTerms, Objective, Scope, StepCounts


class Focal(Objective):
    splits_documents: ClassVar[bool] = True

    gamma: NonNegativeInt = 2

    @property
    def fields(self) -> Mapping[str, Field]:
        return {"importance": Field(default=1.0)}

    @property
    def metrics(self) -> Sequence[str]:
        return ["cross_entropy"]

    def denominator(self, counts: StepCounts) -> float:
        return counts.targets

    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        ops, log_probs = head.ops, head.log_probs()
        losses = -log_probs * head.tensor(head.field("importance"))
        for _ in range(self.gamma):
            losses = losses * (-ops.exp(log_probs) + 1.0)
        return LossTerms(ops.sum(losses, 0), Scope.TOKENS, {"cross_entropy": ops.sum(-log_probs, 0)})
