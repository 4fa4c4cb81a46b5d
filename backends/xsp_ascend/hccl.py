"""HCCL's settings and rules. It reads its variables once, so they are set before the first communicator is made."""

import math
import os

from xsp.errors import InputError

_REDUCIBLE = ("float32", "bfloat16", "float16", "int8", "int16", "int32", "int64")
_CONNECT_SECONDS = 120, 7200
_EXEC_SECONDS = 1, 2**31 - 1
"""0 would mean no time-out."""


def set_timeouts(seconds: float) -> None:
    """Hand `train.timeout` to HCCL, within the ranges that it takes. A variable that the user has set stands."""
    for name, (least, most) in (("HCCL_CONNECT_TIMEOUT", _CONNECT_SECONDS), ("HCCL_EXEC_TIMEOUT", _EXEC_SECONDS)):
        os.environ.setdefault(name, str(math.ceil(min(max(seconds, least), most))))


def make_deterministic() -> None:
    """Fix the order of HCCL's sums. "strict", which a user may have set, asks for more and stands."""
    if os.environ.get("HCCL_DETERMINISTIC", "").lower() != "strict":
        os.environ["HCCL_DETERMINISTIC"] = "true"


def require_reducible(collective: str, dtype: str) -> None:
    if dtype not in _REDUCIBLE:
        raise InputError(f"{collective}: HCCL cannot sum {dtype}. Cast to one of {', '.join(_REDUCIBLE)}.")
