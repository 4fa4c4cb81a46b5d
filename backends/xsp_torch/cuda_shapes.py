"""An A100's kernels on shapes alone. torch knows its own operators' shapes, so the real calls are made."""

from xsp.api.backend import Backend
from xsp.layout.launch import Launch
from xsp_torch import shapes
from xsp_torch.cuda import CudaKernels


def load(launch: Launch) -> Backend:
    return shapes.load(launch, CudaKernels)
