"""Following a caller's autocast, which xsp's own functions turn off."""

import torch

from xsp.api.ops import Tensor


def autocast(x: Tensor) -> Tensor:
    """`x` in the dtype in which torch would multiply it."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
