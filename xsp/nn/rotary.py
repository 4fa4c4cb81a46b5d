"""Rotary position embedding (RoPE)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xsp.api.ops import Tensor, Tensors
from xsp.api.portable.pointwise import rope
from xsp.comm.mesh import MeshShard


@dataclass(frozen=True, eq=False)
class Rotary:
    """Applies RoPE to queries or keys. A model's layers share one instance, and so one cos/sin table per shard."""

    frequencies: NDArray[np.float32]
    """The radians per position for each pair of a head's elements. The remaining elements are not rotated."""
    scale: float = 1.0
    """YaRN's attention factor. It is not part of the tables, because a fused kernel may require values in [-1, 1]."""
    interleaved: bool = False
    """Whether pairs are adjacent elements, as in GPT-J.

    The output is in rotate-half order either way. Q and K are permuted identically, so the scores do not change.
    """
    for_length: Callable[[int], NDArray[np.float32]] | None = None
    """If set, it gives the frequencies for a document of a given length, as in LongRoPE and dynamic NTK scaling."""

    def __call__(self, x_THD: Tensor, shard: MeshShard) -> Tensor:
        shard.mesh.axes("rotary", tokens=len(shard)).check(x_THD, "tokens heads dim")
        cos_T1D, sin_T1D = self.tables(shard)
        return rope(shard.mesh.kernels, x_THD, cos_T1D, sin_T1D, self.interleaved, float(self.scale))

    def tables(self, shard: MeshShard) -> Tensors:
        """Return the cosines and sines of the shard's positions, in the layout that `Kernels.rotary` accepts."""
        return shard.cached(self, lambda: self._tables(shard))

    def _tables(self, shard: MeshShard) -> Tensors:
        frequencies = self.frequencies
        if self.for_length and len(shard):
            documents = np.searchsorted(shard.cu_seqlens, shard.indices, "right") - 1
            lengths, rows = np.unique(np.diff(shard.cu_seqlens)[documents], return_inverse=True)
            frequencies = np.stack([self.for_length(length) for length in lengths.tolist()])[rows, None]
        # The angles are rounded to float32, as they were when the pretrained models were trained.
        angles = shard.positions.astype(np.float32)[:, None, None] * frequencies
        return [shard.mesh.ops.from_numpy(np.tile(function(angles), 2)) for function in (np.cos, np.sin)]
