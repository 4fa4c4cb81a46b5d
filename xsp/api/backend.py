"""`Backend`, which bundles the ops, kernels, device and transport of a framework, and the `Device` interface."""

import resource
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, field
from operator import add
from pathlib import Path
from typing import Any

from xsp.api.kernels import Kernels
from xsp.api.ops import Ops, Tensor
from xsp.api.transport import Pending, Transport
from xsp.errors import InputError
from xsp.launch import Launch
from xsp.layout.hardware import CPU, Hardware


class NoDeviceError(InputError):
    """The framework is installed, but the hardware that the backend needs is missing."""


def require_own_device(local_rank: int, visible: int, noun: str, fallback: str) -> None:
    """Raise an `InputError` if no device is left for `local_rank`. `fallback` names the CPU backend to suggest."""
    if local_rank >= visible:
        raise InputError(
            f"Local rank {local_rank} has no {noun} of its own: this process sees {visible}. "
            f"Use fewer ranks, or XSP_BACKEND={fallback}."
        )


@dataclass
class Work:
    """The compute that a dry run counts for the device. It excludes collectives."""

    matmul_flops: int = 0
    attention_flops: int = 0
    other_bytes: int = 0
    """The memory traffic of all operators except matmuls, attention and the delta rule's scan."""
    launches: int = 0
    host_syncs: int = 0
    offload_bytes: int = 0
    """The bytes that are copied to and from host memory."""

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(add, astuple(self), astuple(other)))


@dataclass
class Usage:
    """The live and peak bytes of the tensors that a dry run tracks, and the compute that it has counted."""

    live: int = 0
    peak: int = 0
    work: Work = field(default_factory=Work)
    host: int = 0
    host_peak: int = 0
    """`host` and `host_peak` are the same for the tensors that are offloaded to host memory."""

    def add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def add_on_host(self, size: int) -> None:
        self.host += size
        self.host_peak = max(self.host_peak, self.host)


class Device(ABC):
    """The CPU, GPU or NPU of one rank: memory management, timing and profiling."""

    dtypes: tuple[str, ...]
    """The supported training dtypes, fastest first."""
    hardware: Hardware = CPU
    """The speeds that the attention planner assumes."""
    accelerator = False
    """Whether this is a GPU or NPU. If so, the fused kernels are compared with the portable ones at start-up."""

    @property
    def card_name(self) -> str:
        """The device name from the driver, such as "NVIDIA A100-SXM4-80GB". Runs on known devices report MFU."""
        return ""

    def peak_memory(self) -> int:
        """Return the peak allocated bytes, like `max_memory_allocated`. On a CPU, return the process's peak RSS."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def metered(self, usage: Usage) -> AbstractContextManager[object]:
        """Return a context manager that counts memory and compute into `usage`. Only a meta device counts anything."""
        return nullcontext()

    def offload(self, x: Tensor) -> Callable[[], Pending[Tensor]]:
        """Start offloading `x` to host memory, and return a function that starts copying it back.

        On a CPU, both steps do nothing.
        """
        return lambda: Pending.ready(x)

    def offload_again(self, x: Tensor, earlier: Callable[[], Pending[Tensor]]) -> Callable[[], Pending[Tensor]]:
        """Like `offload`, for new values of a tensor that `earlier` holds. This may reuse its host memory."""
        return self.offload(x)

    def finish_offloading(self) -> None:  # noqa: B027
        """Order later work after the copies in flight, so that their device memory can be reused."""

    def mark(self) -> Any:
        """Record a timing event after the work that is queued so far, like `Event.record`. This does not block."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """Return the seconds between two events from `mark`. This blocks until the device has reached both."""
        return float(end - start)

    def trace(self, folder: Path) -> AbstractContextManager[object]:
        """Return a context manager that runs the framework's profiler. It writes into the existing, empty `folder`."""
        raise InputError(f"profile.steps is set, but this backend's {type(self).__name__} has no profiler.")

    @abstractmethod
    def make_deterministic(self) -> None:
        """Enable deterministic algorithms for the rest of the process. xsp calls this before the ranks connect."""

    @abstractmethod
    def release(self, x: Tensor) -> None:
        """Free the storage of a flat tensor, even if autograd has saved it or its views. This is ZeRO-3's reshard."""

    @abstractmethod
    def refill(self, x: Tensor, values: Tensor) -> None:
        """Reallocate the storage of a released tensor and copy `values` into it.

        Autograd graphs that saved the tensor must read the new values, and must not report an in-place modification.
        """

    def reallocate(self, x: Tensor, ops: Ops) -> None:
        """Reallocate a released tensor like `refill`, but with arbitrary contents, for an all-gather to write into."""
        self.refill(x, ops.zeros(x.shape, ops.dtype(x)))


@dataclass(frozen=True)
class Backend:
    """A framework together with a device type, such as torch-cuda."""

    name: str
    ops: Ops
    kernels: Kernels
    device: Device
    join: Callable[[Launch, float], Transport | None]
    """Connect to the other ranks, given the collective time-out in seconds. It returns None for a single process."""
    versions: Mapping[str, str]
    """The versions of the framework and of the vendor's libraries, by name."""

    def choose_dtype(self, wanted: str) -> str:
        """Resolve `train.dtype`, and raise an `InputError` if the device does not support it."""
        if wanted == "auto":
            return self.device.dtypes[0]
        if wanted not in self.device.dtypes:
            raise InputError(f"train.dtype is {wanted}, but {self.name} trains in {' or '.join(self.device.dtypes)}.")
        return wanted
