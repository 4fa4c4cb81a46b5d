"""Putting the tiled loss in the place of a model's output layer, for the length of one forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from xsp.api.ops import Tensor
from xsp_torch.transformers.precision import autocast


def is_plain(head: Any) -> bool:
    """Whether it is one product with a float matrix: no bias, no adapter and no quantisation."""
    return type(head).forward is torch.nn.Linear.forward and head.bias is None and head.weight.is_floating_point()


@contextmanager
def diverted(head: Any, score: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """`head` projects no token, and the model's logits are `score(hidden, weight)` as [1, values, 1].

    Under FSDP2 the weight is whole only inside the head's forward, and is gathered again only for a backward that
    enters through the model's output. These hooks lie inside FSDP2's own.
    """
    hidden: list[Tensor] = []

    def before(_: Any, arguments: tuple[Tensor]) -> Tensor:
        hidden.append(arguments[0])
        return arguments[0][..., :0, :].detach()

    def after(*_: Any) -> Tensor:
        # A copy, since FSDP2 warns of an output that is a view.
        return score(autocast(hidden.pop().flatten(0, -2)), head.weight).reshape(1, -1, 1).clone()

    with head.register_forward_pre_hook(before), head.register_forward_hook(after, prepend=True):
        yield
