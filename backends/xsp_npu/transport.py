"""torch.distributed over HCCL."""

from typing import Any

import torch.distributed as dist

from xsp.api.ops import Ops
from xsp.api.transport import Communicator, Transport
from xsp.layout.launch import Launch
from xsp_ascend import hccl
from xsp_ascend.communicator import HcclCommunicator
from xsp_torch.transport import TorchCommunicator, TorchTransport

_WATCHDOG_DELAY = 30.0
"""torch_npu's watchdog waits this much longer than HCCL, whose own time-out then logs which peer was late."""


def join(ops: Ops, launch: Launch, timeout: float) -> Transport | None:
    hccl.set_timeouts(timeout)
    return _HcclTransport(ops, launch, timeout + _WATCHDOG_DELAY) if launch.world > 1 or dist.is_initialized() else None


class _HcclTransport(TorchTransport):
    def __init__(self, ops: Ops, launch: Launch, timeout: float) -> None:
        super().__init__("hccl", launch, timeout)
        self._ops = ops

    def communicator(self, group: Any) -> Communicator:
        return HcclCommunicator(TorchCommunicator(group), self._ops, dist.get_world_size(group), dist.get_rank(group))
