"""The base class of GPU and NPU devices: event timing, peak memory, and offloading to host memory on a side stream."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from xsp.api.backend import Device
from xsp.api.ops import Tensor
from xsp.api.transport import Pending


class _Copy(NamedTuple):
    """An asynchronous copy between the device and the host."""

    done: Any
    """The side stream's event that marks the end of the copy."""
    tensor: Tensor
    """A reference that keeps the allocator from reusing the tensor's memory during the copy."""


@dataclass(frozen=True)
class _Offloaded:
    """A tensor in pinned host memory. Calling it starts a copy to the device."""

    host: Tensor
    prefetch: Callable[[Tensor], Pending[Tensor]]

    def __call__(self) -> Pending[Tensor]:
        return self.prefetch(self.host)


class Accelerator(Device):
    """A device that executes asynchronously. Only `seconds_between` synchronizes the host with it.

    Offloaded tensors are copied on a side stream, one at a time. Their device memory is allocated on the compute
    stream, and stays referenced until that stream has been made to wait for the copy. The allocator can then reuse the
    memory immediately, however far ahead the host runs. torch's `record_stream` would delay the reuse, and MindSpore
    has no equivalent.
    """

    accelerator = True

    def __init__(self) -> None:
        self._device_copy: _Copy | None = None
        self._host_copies: deque[_Copy] = deque()

    @property
    @abstractmethod
    def runtime(self) -> Any:
        """The framework's module with `Stream`, `Event`, `current_stream` and `max_memory_allocated`, like
        `torch.cuda`.
        """

    @abstractmethod
    def on_stream(self, stream: Any) -> AbstractContextManager[Any]:
        """Return a context manager that makes `stream` the current stream."""

    @abstractmethod
    def empty_like(self, x: Tensor, *, pinned: bool) -> Tensor:
        """Allocate a contiguous tensor like `x`, in pinned host memory if `pinned`, and otherwise on the device."""

    def peak_memory(self) -> int:
        return int(self.runtime.max_memory_allocated())

    def mark(self) -> Any:
        event = self.runtime.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def offload(self, x: Tensor) -> Callable[[], Pending[Tensor]]:
        if not all(x.shape):
            return super().offload(x)
        host = self.empty_like(x, pinned=True)
        self._start_copy(x.contiguous(), host, to_host=True)
        return _Offloaded(host, self._prefetch)

    def offload_again(self, x: Tensor, earlier: Callable[[], Pending[Tensor]]) -> Callable[[], Pending[Tensor]]:
        if isinstance(earlier, _Offloaded):  # An empty tensor is not offloaded.
            self._start_copy(x.contiguous(), earlier.host, to_host=True)
        return earlier

    def _prefetch(self, host: Tensor) -> Pending[Tensor]:
        x = self.empty_like(host, pinned=False)
        self._start_copy(x, host, to_host=False)

        def wait() -> Tensor:
            # If a later copy has started, the compute stream is already waiting for this one.
            if self._device_copy and self._device_copy.tensor is x:
                self.finish_offloading()
            return x

        return Pending(wait)

    def _start_copy(self, x: Tensor, host: Tensor, *, to_host: bool) -> None:
        self.finish_offloading()
        # Queued kernels may still be writing `x`, or using its memory for an earlier tensor.
        self._side.wait_stream(self.runtime.current_stream())
        target, source = (host, x) if to_host else (x, host)
        with self.on_stream(self._side):
            target.copy_(source, non_blocking=True)
        done = self._side.record_event()
        self._device_copy = _Copy(done, x)
        # Streams do not order the host's accesses, so pinned buffers stay referenced until their copies have completed.
        while self._host_copies and self._host_copies[0].done.query():
            self._host_copies.popleft()
        self._host_copies.append(_Copy(done, host))

    def finish_offloading(self) -> None:
        if self._device_copy:
            self.runtime.current_stream().wait_event(self._device_copy.done)
            self._device_copy = None

    @cached_property
    def _side(self) -> Any:
        return self.runtime.Stream()
