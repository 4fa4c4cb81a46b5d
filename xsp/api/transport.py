"""The plain collectives that a backend supplies. Their gradients are written once, in `xsp.comm`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Generic, Protocol, TypeVar

from xsp.api.ops import Tensor

PATIENCE = timedelta(hours=1)
"""How long ranks wait for each other at the start, when some may still be downloading or tokenising."""

T = TypeVar("T")
U = TypeVar("U")


class Pending(Generic[T]):
    """A result that may still be on its way. Wait for it exactly once."""

    def __init__(self, wait: Callable[[], T]) -> None:
        self.wait = wait

    @staticmethod
    def ready(value: U) -> "Pending[U]":
        return Pending(lambda: value)

    def then(self, finish: Callable[[T], U]) -> "Pending[U]":
        return Pending(lambda: finish(self.wait()))


class Communicator(ABC):
    """One group of two or more ranks. Buffers are contiguous, and are cut and joined along their first axis."""

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Pending[Tensor]:
        """The sum over the members. It may overwrite `x`."""

    @abstractmethod
    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        """Every member's `x`, all of one shape, in the order of the members."""

    def all_gather_into(self, out: Tensor, x: Tensor) -> Pending[Tensor]:
        """`all_gather` into `out`, of which `x` may be this member's own part. If it gives another tensor, xsp copies.

        A graph that saved `out` must not notice the write.
        """
        return self.all_gather(x)

    @abstractmethod
    def reduce_scatter(self, x: Tensor) -> Pending[Tensor]:
        """This member's equal part of the sum."""

    @abstractmethod
    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending[Tensor]:
        """Send `send[m]` rows to each member m, and get `receive[m]` from it. Any count may be 0."""

    def all_to_all_even(self, x: Tensor, members: int) -> Pending[Tensor]:
        """`all_to_all` where every member sends each of the `members` the same number of rows."""
        rows = [x.shape[0] // members] * members
        return self.all_to_all(x, rows, rows)

    def send_recv(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending[Tensor]:
        """`all_to_all` where each member has few peers, as in a pair or a ring. Even a member with none calls it."""
        return self.all_to_all(x, send, receive)


class Store(Protocol):
    """Counters that all ranks share. They answer even while a collective hangs."""

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter that starts at 0, and give its new value."""


class Transport(ABC):
    """This process's connection to the other ranks of its job."""

    rank: int
    world: int
    store: Store

    @abstractmethod
    def connect(self, groups: Sequence[Sequence[int]]) -> Communicator | None:
        """Make a communicator for each group, and give the one that has this rank. All ranks make the same calls."""

    @abstractmethod
    def close(self) -> None: ...
