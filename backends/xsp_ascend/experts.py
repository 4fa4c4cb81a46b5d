"""The experts' products within the limits of CANN's GroupedMatmul."""

from abc import abstractmethod

from xsp.api import fused_routing
from xsp.api.ops import Tensor
from xsp.layout.shard import Ints
from xsp_ascend.kernels import AscendKernels

BY_ROWS, BY_TERMS = 0, 2
"""CANN's group types: the groups cut the result's rows, or the axis that is summed over."""

_MOST_EXPERTS = 1024
_MOST_FEATURES = 2**16 - 1


class AscendExperts(AscendKernels):
    groups_by_terms = True
    """Whether the framework has that group type, which a weight's gradient needs."""

    @abstractmethod
    def fused_grouped_matmul(self, a: Tensor, b: Tensor, ends: Tensor, group_type: int) -> Tensor:
        """A `fused_routing.Product`, with int64 ends. CANN reads from the strides which operand is transposed."""

    def grouped_matmul(self, x_RC: Tensor, weight_EOC: Tensor, counts: Ints) -> Tensor:
        ops, (experts, *features) = self.ops, weight_EOC.shape
        limits = {
            "this release of the framework has no operator for the gradient": self.groups_by_terms,
            f"CANN takes {_MOST_EXPERTS:,} experts at most": experts <= _MOST_EXPERTS,
            f"CANN takes {_MOST_FEATURES:,} features at most": max(features) <= _MOST_FEATURES,
            # With one feature, strides cannot tell a matrix from its transpose.
            "CANN needs two features or more": min(features) > 1,
            "input and weight need one dtype": ops.dtype(x_RC) == ops.dtype(weight_EOC),
        }
        # CANN takes no list of one group, and for that the portable kernel is one product too.
        if experts == 1 or not self._takes("grouped_matmul", x_RC, limits):
            return super().grouped_matmul(x_RC, weight_EOC, counts)

        def product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
            return self.fused_grouped_matmul(a, b, ends, BY_ROWS if len(b.shape) == 3 else BY_TERMS)

        return fused_routing.grouped_matmul(ops, product, x_RC, weight_EOC, counts, dense=ops.contiguous, index="int64")
