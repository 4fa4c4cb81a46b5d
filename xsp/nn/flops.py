"""Model FLOPs per step, for MFU. The count does not depend on the layout, activation checkpointing or the kernels."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from xsp.layout.shard import Ints
from xsp.nn.model import Block, Model
from xsp.sequence.planner.mask import Mask


@dataclass
class Flops:
    """A model's matmul FLOPs for forward plus backward. A multiply-add counts as 2 FLOPs."""

    per_token: int = 0
    per_target: int = 0
    """The FLOPs of the LM head, which computes logits only for tokens that have a label."""
    per_pair: Counter[int | None] = field(default_factory=Counter)
    """The attention FLOPs per unmasked (query, key) pair, by sliding window size."""

    @classmethod
    def of(cls, model: Model) -> "Flops":
        flops, backward = cls(), False
        for block in model.blocks:
            # The backward pass stops at the first block that has trainable weights.
            backward = backward or any(parameter.requires_grad for parameter in block.parameters)
            if block is model.head:
                flops.per_target += block.weight_flops(backward)
            elif block is not model.embedding:
                flops.per_token += block.weight_flops(backward)
                flops._add_attention(block, passes=3 if backward else 1)
        return flops

    def step(self, lengths: Ints, targets: int) -> int:
        """Return the FLOPs of a step with documents of these `lengths` and with `targets` labels."""
        cu_seqlens = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        pairs = {
            window: int(Mask(cu_seqlens, window=window).work_before(cu_seqlens[-1:])[0]) for window in self.per_pair
        }
        attention = sum(cost * pairs[window] for window, cost in self.per_pair.items())
        return self.per_token * int(cu_seqlens[-1]) + self.per_target * targets + attention

    def _add_attention(self, block: Block, passes: int) -> None:
        """Add matmuls of two activations. Backward needs two matmuls for each one in forward."""
        for layer in block.layers():
            flops = layer.flops()
            self.per_token += passes * flops.per_token
            if flops.per_pair:
                self.per_pair[flops.window] += passes * flops.per_pair
