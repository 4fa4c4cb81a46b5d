import re
from pathlib import Path

import pytest

from xsp_torch.cpu import CpuOps

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")


def is_advised(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, stop, flags in mappings if int(start, 16) <= address < int(stop, 16))
    return "hg" in flags.split()


def test_large_zeros_ask_for_huge_pages_and_can_still_be_released():
    x = CpuOps("cpu").zeros([9, 1 << 20], "float32")
    assert is_advised(x.data_ptr())
    assert is_advised(x.data_ptr() + x.nbytes - 1)
    assert not x.any()
    assert x.untyped_storage().resize_(0).nbytes() == 0
