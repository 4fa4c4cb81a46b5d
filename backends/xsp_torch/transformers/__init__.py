"""Sequence (context) parallelism for a transformers model in the user's own training loop or in a Trainer."""

from xsp_torch.transformers.parallel import SequenceParallel, sequence_parallel
from xsp_torch.transformers.trainer import SequenceParallelMixin

__all__ = ["SequenceParallel", "SequenceParallelMixin", "sequence_parallel"]
