"""Sequence parallelism for a transformers model, in its owner's own loop."""

from xsp_torch.transformers.parallel import SequenceParallel, sequence_parallel

__all__ = ["SequenceParallel", "sequence_parallel"]
