"""An A100's kernels on meta tensors, for a dry run. It makes the real calls, and needs no Triton."""

from xsp.api.backend import Backend
from xsp.layout.launch import Launch
from xsp_torch import shapes
from xsp_torch.cuda import CudaOps, cuda_kernels


def load(launch: Launch) -> Backend:
    return shapes.load(launch, cuda_kernels, _MetaOps("meta"))


class _MetaOps(shapes.MetaOps, CudaOps):
    pass
