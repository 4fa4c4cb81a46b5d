"""Differentiable all-to-alls that run while other work is computed, in the forward and in the backward pass."""

from collections.abc import Sequence

from xsp.api.ops import Tensor, Tensors
from xsp.api.transport import Pending
from xsp.comm.group import Group


class OverlappedExchanges:
    """All-to-alls on one group whose start and wait are separate autograd nodes.

    The backward of a wait starts the reverse all-to-all, and the backward of the start waits for it. An empty tensor
    links each node to the one before. Every rank therefore runs their backward in exactly the reverse order, however
    the rest of its graph looks.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._ops = group, group.ops
        self._link: Tensors = []

    def start(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending[Tensor]:
        """Start `Group.all_to_all`. The result of `wait` is differentiable."""
        group, ops, links = self._group, self._ops, len(self._link)
        in_flight: list[Pending[Tensor]] = []

        def link() -> Tensor:
            return ops.zeros([0], "float32")

        def start(x: Tensor, *_: Tensor) -> tuple[Tensors, Tensors]:
            in_flight.append(group.all_to_all(x, send, receive))
            return [link()], []

        def start_reverse(_: Tensors, grads: Tensors) -> Tensors:
            in_flight.append(group.all_to_all(grads[0], receive, send))
            return [link()]

        def wait() -> Tensor:
            y, *self._link = ops.custom_vjp(
                lambda _: ([in_flight.pop().wait(), link()], []), start_reverse, *self._link
            )
            return y

        self._link = ops.custom_vjp(start, lambda *_: [in_flight.pop().wait(), *[link()] * links], x, *self._link)
        return Pending(wait)
