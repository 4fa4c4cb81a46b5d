"""Initial values. Each depends on the seed, the weight's name and the element's index, and on nothing else."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xsp.nn.normal import mixed as mixed
from xsp.nn.normal import normal


@dataclass(frozen=True)
class Initial:
    """Normally distributed, or with no `spread` constant."""

    mean: float = 0.0
    spread: float = 0.0

    def values(self, seed: int, name: str, shape: tuple[int, ...], box: tuple[slice, ...]) -> NDArray[np.float32]:
        """The elements in `box` of a weight of `shape`."""
        axes = [
            np.arange(part.start, part.stop, dtype=np.uint64) * np.uint64(math.prod(shape[axis + 1 :]))
            for axis, part in enumerate(box)
        ]
        sizes = [len(offsets) for offsets in axes]
        if not (self.spread and all(sizes)):
            return np.full(sizes, self.mean, np.float32)
        key = np.frombuffer(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8], "<u8")
        values = normal(sum(np.ix_(*axes[:-1]), key).ravel(), axes[-1]).reshape(sizes)
        values *= np.float32(self.spread)
        values += np.float32(self.mean)
        return values


ZEROS, ONES = Initial(), Initial(1.0)
