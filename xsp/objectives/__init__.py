"""Training objectives: the losses that `objective.name` selects. Each is written once, for every backend and layout."""

from xsp.nn.head_outputs import HeadOutputs
from xsp.objectives.base import Field, LossTerms, Objective, Scope, StepCounts

__all__ = ["Field", "HeadOutputs", "LossTerms", "Objective", "Scope", "StepCounts"]
