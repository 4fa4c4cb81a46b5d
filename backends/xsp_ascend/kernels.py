"""The table of the kernels that run on CANN's fused operators, for either framework.

`gated_rms_norm` and `qk_norm_rotary` have no entries. CANN has no operator for either that can be trained, and their
portable versions are made of the fused norm, RoPE and SwiGLU.
"""

from xsp.api.fused import Fused, Table
from xsp_ascend import attention, conv, experts, loss, pointwise
from xsp_ascend.operators import Operators


def cann_table(cann: Operators) -> Table:
    return {
        kernel: [Fused(cann.names[kernel], run, _is_missing if kernel in cann.missing else reason)]
        for module in (attention, conv, pointwise, experts, loss)
        for kernel, (run, reason) in module.entries(cann).items()
    }


def _is_missing(*arguments: object) -> str:
    return "this release of the framework lacks an operator for it"
