"""The table of all Triton kernels. A kernel that this installation cannot compile falls back to torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from xsp.api.fused import NO_GAIN, Table, chained
from xsp.api.kernels import Kernels
from xsp.api.ops import Ops
from xsp.api.probes import PROBES
from xsp_torch.triton import (
    adamw,
    conv_silu,
    cross_entropy,
    glu,
    grouped_matmul,
    launch,
    merge_attention,
    permute,
    rms_norm,
    rotary,
    swiglu,
)  # fmt: skip

_MODULES = adamw, conv_silu, cross_entropy, glu, grouped_matmul, merge_attention, permute, rms_norm, rotary, swiglu
KERNELS: Table = chained(*(module.TABLE for module in _MODULES))


def triton_table(ops: Ops) -> Table:
    """Return the Triton kernels. A dry run assumes that Triton works.

    Otherwise each kernel is compiled at its first use, so one that is unused or turned off never runs.
    """
    if not ops.holds_values:
        return KERNELS
    failure = cache(partial(_failure, ops))

    def reason(name: str, limits: Callable[..., str], kernels: Kernels, *arguments: object) -> str:
        if not failure(name):
            return limits(kernels, *arguments)
        failed = {other: error for other in KERNELS if (error := failure(other))}  # One warning names them all.
        which = "its kernels" if len(failed) == len(KERNELS) else ", ".join(failed)
        kernels.explain(
            "Triton", f"it cannot compile {which}, so torch's operators run ({next(iter(failed.values()))})"
        )
        return NO_GAIN

    return {
        name: [replace(entry, unsupported_reason=partial(reason, name, entry.unsupported_reason)) for entry in entries]
        for name, entries in KERNELS.items()
    }


def _failure(ops: Ops, name: str) -> str:
    """Compile a kernel, forward and backward, and return the error or an empty string.

    This happens up front because a backward cannot fall back after its forward has run. The start-up check makes the
    same calls, so it reuses the compiled kernels.
    """
    if launch.IMPORT_ERROR:
        return _summary(launch.IMPORT_ERROR)
    try:
        PROBES[name](Kernels(ops, KERNELS, logs=False), lambda *shape: ops.zeros(shape, "bfloat16"))
    except Exception as error:  # Triton raises many kinds of exception if a C compiler or driver is missing.
        return _summary(error)
    return ""


def _summary(error: Exception) -> str:
    """Return the last line of a compiler error, which names the cause. The earlier lines quote the source."""
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
