"""Counting the tensor storage that some code allocates and leaves alive."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Storages(TorchDispatchMode):
    """A storage counts once and in full, however many views of it are alive and however small they are."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[StorageWeakRef, tuple[torch.Size, int]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = {StorageWeakRef(x.untyped_storage()) for x in _tensors((args, kwargs))}
        for x in _tensors(result):
            if (storage := StorageWeakRef(x.untyped_storage())) not in given:
                self._made[storage] = x.shape, x.untyped_storage().nbytes()
        return result

    def alive(self, but_shape: tuple[int, ...]) -> int:
        return sum(size for ref, (shape, size) in self._made.items() if not ref.expired() and shape != but_shape)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
