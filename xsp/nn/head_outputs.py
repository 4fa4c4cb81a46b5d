"""What an objective can ask of a model's last block. Everything is computed on demand, without the full logits."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Tensor
from xsp.comm.mesh import MeshShard
from xsp.comm.replicated import replicated_sum, sum_documents
from xsp.layout.dims import SP, TP
from xsp.layout.shard import IGNORE, Ints, targets_by_document
from xsp.nn.logits import TiledLogits


class HeadOutputs:
    """The outputs for one micro-batch, and its fields. All tensors are float32.

    A per-token tensor has this rank's tokens, and is equal on the ranks of a tp group. A per-document tensor has all
    documents of the micro-batch, and is equal on all ranks that share it. Those ranks must all compute the same from
    it, so a per-document tensor that has a gradient must not be used in a per-token loss.
    """

    def __init__(
        self,
        shard: MeshShard,
        loss_scale: float,
        logits: TiledLogits | None = None,
        scores: Tensor | None = None,
        vocabulary: int = 0,
    ) -> None:
        self.shard, self.ops, self.loss_scale = shard.tp_gathered, shard.mesh.ops, loss_scale
        self._logits, self._scores, self.vocabulary = logits, scores, vocabulary

    @property
    def logits(self) -> TiledLogits:
        assert self._logits, "A score head has no logits."
        return self._logits

    def scores(self) -> Tensor:
        """Return the score of each document, if the objective's `head` is "score"."""
        assert self._scores is not None, "An LM head has no scores."
        return self._scores

    def log_probs(self) -> Tensor:
        """Return the log-probability of each token's target, or 0 for a token that has none."""
        return self._log_probs

    def document_log_probs(self) -> Tensor:
        """Return the sum of `log_probs` over each document."""
        return self.document_sums(self._log_probs)

    def document_sums(self, values_T: Tensor) -> Tensor:
        """Sum a per-token tensor over each document."""
        return sum_documents(values_T, self.shard, (SP,))

    def tensor(self, values: NDArray[Any]) -> Tensor:
        """Copy host values to the device."""
        return self.ops.from_numpy(np.asarray(values, np.float32))

    @property
    def mask(self) -> NDArray[np.bool_]:
        """Whether each of this rank's tokens has a target."""
        mask: NDArray[np.bool_] = self.shard.targets != IGNORE
        return mask

    @cached_property
    def target_counts(self) -> Ints:
        """The number of targets in each document."""
        return targets_by_document(self.shard.pack_fields["targets"], self.shard.cu_seqlens)

    def field(self, name: str) -> NDArray[Any]:
        """Return a field's host values for this rank's tokens. A token's row is about that token's target."""
        return self.shard[name]

    def document_field(self, name: str) -> NDArray[Any]:
        """Return the host value for each document of a field that has one number per document."""
        return self.shard.pack_fields[name][self.shard.cu_seqlens[:-1]]

    @cached_property
    def _log_probs(self) -> Tensor:
        return replicated_sum(self.logits.partial_log_probs(), self.shard.mesh, (TP,))
