"""Knowledge distillation: a divergence from a frozen teacher's distribution, or from its stored top-k.

Axes: T the tokens of a tile, V this tp rank's range of the vocabulary, K the stored entries of a token.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from xsp.api.ops import Tensor
from xsp.comm.mesh import Mesh
from xsp.config.schema import CountOrNull, Location, NonNegative, Positive
from xsp.errors import InputError
from xsp.layout.dims import TP
from xsp.layout.shard import Ints
from xsp.nn.head_outputs import HeadOutputs
from xsp.nn.logits import combined_lse
from xsp.objectives.base import LOSS_WEIGHTS, WEIGHTS, Field, LossTerms, Objective, Scope, StepCounts

TEACHER = "teacher"
"""The key in `Shard.shared_cache` of a context manager for the teacher's `TeacherLogits`."""
TeacherLogits = Callable[[Ints], Tensor]
"""Returns the teacher's logits for some rows of a shard, in this tp rank's range of the vocabulary."""

_IDS, _LOG_PROBS = "teacher_ids", "teacher_log_probs"
_MIN_TAIL = 1e-9
_TILE = 256
"""A tile has about eight float32 tensors of its logits' size, so it is smaller than a tile of the cross-entropy."""


class Distill(Objective):
    """The mean over targets of a divergence between the two distributions, each at `temperature`."""

    splits_documents: ClassVar[bool] = True

    loss: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    teacher: Location | None = pydantic.Field(default=None, description="null, or a model's folder or hub id")
    top_k: CountOrNull = None
    temperature: Positive = 1.0
    jsd_beta: float = pydantic.Field(default=0.5, strict=True, gt=0, lt=1, description="a number above 0 and below 1")
    sft_weight: NonNegative = 0.0

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> "Distill":
        if (self.teacher is None) == (self.top_k is None):
            raise ValueError(
                "objective.name=distill needs exactly one of objective.teacher, which names a model, and "
                f"objective.top_k, which is the number of entries per token in the records' {_IDS!r}."
            )
        return self

    @property
    def teacher_path(self) -> str | None:
        return self.teacher

    @property
    def fields(self) -> Mapping[str, Field]:
        stored = dict.fromkeys((_IDS, _LOG_PROBS), Field(width=self.top_k)) if self.top_k else {}
        return {**WEIGHTS, **stored}

    def check(self, values: Mapping[str, NDArray[Any]], vocabulary: int) -> None:
        if not self.top_k:
            return
        ids_TK = np.sort(values[_IDS])
        if ((ids_TK < 0) | (ids_TK >= vocabulary) | (ids_TK % 1 != 0)).any() or not np.diff(ids_TK).all():
            raise InputError(f"each token's {_IDS!r} must be different token ids from 0 to {vocabulary - 1}.")
        if np.logaddexp.reduce(values[_LOG_PROBS], 1).max(initial=0) > 0.05:
            raise InputError(
                f"a token's {_LOG_PROBS!r} add up to a probability above 1. Store log-probabilities, not logits."
            )

    def denominator(self, counts: StepCounts) -> float:
        return counts.targets

    def __call__(self, head: HeadOutputs, counts: StepCounts) -> LossTerms:
        ops, logits, mesh = head.ops, head.logits, head.shard.mesh
        weights = head.field(LOSS_WEIGHTS)
        source: AbstractContextManager[TeacherLogits] = (
            head.shard.shared_cache.pop(TEACHER)
            if self.teacher
            else nullcontext(partial(_stored_logits, head, head.field(_IDS).astype(np.int64), head.field(_LOG_PROBS)))
        )
        with source as teacher:

            def loss(logits_TV: Tensor, rows: Ints) -> tuple[Tensor, Tensor]:
                losses_T, grad_TV = self._divergence(logits_TV, teacher(rows), mesh)
                if self.sft_weight:
                    extra_T, dextra_TV = logits.cross_entropy(logits_TV, rows)
                    losses_T = losses_T + extra_T * self.sft_weight
                    grad_TV = grad_TV + ops.cast(dextra_TV, "float32") * self.sft_weight
                return losses_T, ops.cast(grad_TV, ops.dtype(logits_TV))

            return LossTerms(logits.summed(loss, head.loss_scale, weights, _TILE), Scope.RANK)

    def _divergence(self, student_TV: Tensor, teacher_TV: Tensor, mesh: Mesh) -> tuple[Tensor, Tensor]:
        """Return this rank's part of each row's divergence, and the gradient of the student's logits."""
        ops, beta = mesh.ops, self.jsd_beta
        log_q, log_p = (_log_softmax(ops.cast(x, "float32") / self.temperature, mesh) for x in (student_TV, teacher_TV))
        q = ops.exp(log_q)
        # `pull` is q times the derivative by q, without the multiples of q that the softmax cancels.
        if self.loss == "forward_kl":
            pull = -ops.exp(log_p)
            terms = pull * (log_q - log_p)
        elif self.loss == "reverse_kl":
            terms = pull = q * (log_q - log_p)
        else:
            first, second = log_p + math.log(beta), log_q + math.log(1 - beta)
            top = ops.maximum(first, second)
            log_mixture = top + ops.log(ops.exp(first - top) + ops.exp(second - top))
            pull = q * (log_q - log_mixture) * (1 - beta)
            terms = pull + ops.exp(log_p) * (log_p - log_mixture) * beta
        total_T1 = mesh.group(TP).all_reduce(ops.sum(pull, 1, keep=True)).wait()
        return ops.sum(terms, 1), (pull - q * total_T1) / self.temperature


def _log_softmax(x_TV: Tensor, mesh: Mesh) -> Tensor:
    ops = mesh.ops
    top_T1 = ops.max(x_TV, 1, keep=True)
    lse_T = ops.reshape(top_T1, x_TV.shape[:1]) + ops.log(ops.sum(ops.exp(x_TV - top_T1), 1))
    return x_TV - ops.reshape(combined_lse(lse_T, mesh), top_T1.shape)


def _stored_logits(head: HeadOutputs, ids_TK: Ints, log_probs_TK: NDArray[np.float32], rows: Ints) -> Tensor:
    """Complete the stored top-k to a distribution, in which all other tokens share the remaining probability."""
    ops, own, ids_TK, log_probs_TK = head.ops, head.logits.vocab_range, ids_TK[rows], log_probs_TK[rows]
    tail_T1 = np.maximum(1 - np.exp(log_probs_TK.astype(np.float64)).sum(1, keepdims=True), _MIN_TAIL)
    others_T1 = np.log(tail_T1 / max(head.vocabulary - ids_TK.shape[1], 1))
    is_own = (own.start <= ids_TK) & (ids_TK < own.stop)
    places = (np.arange(len(rows))[:, None] * len(own) + ids_TK - own.start)[is_own]
    flat = ops.zeros([len(rows) * len(own)], "float32")
    flat = ops.index_add(flat, ops.from_numpy(places), head.tensor((log_probs_TK - others_T1)[is_own]))
    return ops.reshape(flat, [len(rows), len(own)]) + head.tensor(others_T1)
