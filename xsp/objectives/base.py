"""The interface of an objective: what it needs from the data, what it divides by, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Tensor
from xsp.config.schema import Section
from xsp.layout.pack import Pack
from xsp.nn.head_outputs import HeadOutputs

LOSS_WEIGHTS, REFERENCE = "loss_weights", "ref_log_probs"


class Field(NamedTuple):
    """Numbers that a record has beside its tokens: one for the document, or one for each token or target."""

    default: float | None = None
    """The value for a record without the field. With None, the field is required."""
    width: int | None = None
    """If set, each token has a list of this many numbers."""
    aliases: tuple[str, ...] = ()
    """Other names for the field in a record."""
    per: Literal["any", "document", "token"] = "any"
    """Whether a record must give one number, or a list."""

    def filled(self, tokens: int) -> NDArray[np.float32]:
        """Return the rows of `tokens` tokens that lack the field."""
        return np.full((tokens, self.width) if self.width else tokens, self.default or 0.0, np.float32)


WEIGHTS = MappingProxyType({LOSS_WEIGHTS: Field(default=1.0, aliases=("loss_scale",))})
"""The `fields` of an objective that takes weights for tokens and turns."""


class StepCounts(NamedTuple):
    """The size of a step, over all ranks. For an objective that `splits_documents`, only `targets` is counted."""

    targets: int
    examples: int = 0
    """The number of documents or, for an objective that has `pairs`, of pairs."""
    chosen_targets: int = 0
    """The targets in the first document of each example."""

    @classmethod
    def of(cls, packs: Sequence[Pack], group_size: int) -> "StepCounts":
        targets = np.concatenate([np.zeros(0, np.int64), *(pack.document_targets for pack in packs)])
        return cls(int(targets.sum()), len(targets) // group_size, int(targets[::group_size].sum()))


class Scope(Enum):
    """What the terms of a loss are sums of. That says which ranks have the same value, so that it counts once."""

    TOKENS = "tokens"
    """Per-token tensors, which are equal on the ranks of a tp group."""
    DOCUMENTS = "documents"
    """Per-document tensors, which are equal on all ranks that share the micro-batch."""
    RANK = "rank"
    """This rank's own part, as `TiledLogits.summed` returns it."""


class LossTerms(NamedTuple):
    """One micro-batch's summed loss and summed metrics, as float32 scalars. xsp divides all by the `denominator`."""

    loss: Tensor
    scope: Scope
    metrics: Mapping[str, Tensor] = MappingProxyType({})


class Objective(Section, ABC):
    """The base class of objectives. Its pydantic fields are the keys of the config's `objective` section."""

    pairs: ClassVar[bool] = False
    """Whether a record is a chosen and a rejected document. The two are consecutive in one micro-batch."""
    splits_documents: ClassVar[bool] = False
    """Whether the loss is a sum over tokens, so that a document may be split or share attention with others."""
    head: ClassVar[str] = "lm"
    """The model's last block: "lm", or "score" for one number per document."""

    @property
    def group_size(self) -> int:
        return 2 if self.pairs else 1

    @property
    def fields(self) -> Mapping[str, Field]:
        """The fields to read from each record."""
        return {}

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the metrics in the `LossTerms`."""
        return ()

    @property
    def uses_reference(self) -> bool:
        """Whether to supply each document's log-probability under the initial weights, as the field `ref_log_probs`."""
        return False

    @property
    def teacher_path(self) -> str | None:
        """The frozen model that runs on each micro-batch first, if there is one."""
        return None

    def check(self, values: Mapping[str, NDArray[Any]], vocabulary: int) -> None:
        """Raise an InputError if the fields of one document, with a row for each of its targets, are invalid."""

    @abstractmethod
    def denominator(self, counts: StepCounts) -> float:
        """Return the number by which the step's summed loss is divided."""

    @abstractmethod
    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        """Return the terms of one micro-batch, which may have no documents."""
