"""The rule on dtypes that attention and the delta rule share."""

from xsp.api.ops import FLOATS, Ops, Tensor
from xsp.errors import InputError


def common_dtype(ops: Ops, q: Tensor, k: Tensor, v: Tensor, where: str) -> str:
    """Anything but one floating-point dtype is refused."""
    dtypes = [ops.dtype(x) for x in (q, k, v)]
    if len(set(dtypes)) > 1 or dtypes[0] not in FLOATS:
        raise InputError(
            f"{where}: q is {dtypes[0]}, k is {dtypes[1]} and v is {dtypes[2]}. "
            f"Cast them all to one of {', '.join(FLOATS)}."
        )
    return dtypes[0]
