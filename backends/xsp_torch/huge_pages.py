"""Transparent huge pages for large CPU tensors. Fresh memory fills several times faster in those.

torch's own switch, `THP_MEM_ALLOC_ENABLE`, also takes small activations, which then share huge pages with free memory.
"""

import ctypes
import mmap

from xsp.api.ops import Tensor

_LEAST_BYTES = 32 << 20
"""From this size on, glibc gives a tensor a mapping of its own, so the advice ends with the tensor."""


def in_huge_pages(x: Tensor) -> Tensor:
    """Advise the kernel about a new tensor that is yet to be written. It may ignore the advice."""
    if x.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        offset = x.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(x.data_ptr() - offset), ctypes.c_size_t(x.nbytes + offset)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return x
