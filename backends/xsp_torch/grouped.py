"""The experts' products on torch's grouped GEMM, on the GPUs for which that is one kernel.

On any other, the A100 too, the operator is missing or is a loop of products that first waits for the device.
"""

import torch

from xsp.api import fused_routing
from xsp.api.kernels import Kernels
from xsp.api.ops import Tensor
from xsp.layout.shard import Ints

_OLDEST_TORCH = {9: "2.8.0.dev0", 10: "2.9.0.dev0"}
"""By the major number of a GPU's compute capability."""
_MOST_EXPERTS = 1023
_ALIGNMENT = 16
"""Bytes, of every row."""


class GroupedKernels(Kernels):
    generation: int
    """The major number of the GPU's compute capability."""

    def grouped_matmul(self, x_RC: Tensor, weight_EOC: Tensor, counts: Ints) -> Tensor:
        if len(counts) == 1:  # The portable kernel is one product too.
            return super().grouped_matmul(x_RC, weight_EOC, counts)
        if obstacle := self._grouped_obstacle(x_RC, weight_EOC):
            self.decline("grouped_matmul", obstacle)
            return super().grouped_matmul(x_RC, weight_EOC, counts)
        self.ran("grouped_matmul", "_grouped_mm")
        product = torch.ops.aten._grouped_mm
        return fused_routing.grouped_matmul(
            self.ops, product, x_RC, weight_EOC, counts, dense=self._dense, index="int32"
        )

    def _grouped_obstacle(self, x: Tensor, weight: Tensor) -> str | None:
        if self.generation not in _OLDEST_TORCH:
            return "torch has a fused operator only for compute capabilities 9 and 10"
        if torch.__version__ < (oldest := _OLDEST_TORCH[self.generation]):
            return f"the fused operator for this GPU came with torch {oldest.removesuffix('.0.dev0')}"
        if not x.dtype == weight.dtype == torch.bfloat16:
            return "the fused operator takes only bfloat16"
        if not (x.numel() and weight.numel()):
            return "the fused operator takes no empty tensor"
        if len(weight) > _MOST_EXPERTS:
            return f"the fused operator takes {_MOST_EXPERTS:,} experts at most"
        if any(size * x.element_size() % _ALIGNMENT for size in weight.shape[1:]):
            return f"an expert's {weight.shape[2]} inputs and {weight.shape[1]} outputs are not both multiples of 8"
        return None

    def _dense(self, x: Tensor) -> Tensor:
        # The operator reads the stride of an axis of length 1 too, which `contiguous` leaves as it is.
        x = x.contiguous().view(-1).view(x.shape)
        if x.data_ptr() % _ALIGNMENT:
            self.explain(
                "grouped_matmul", f"a tensor that is not aligned to {_ALIGNMENT} bytes is copied for each call"
            )
            return x.clone()
        return x
