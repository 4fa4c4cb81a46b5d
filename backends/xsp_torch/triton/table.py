"""The table of all Triton kernels, without those that this installation cannot compile."""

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
    grouped_matmul,
    launch,
    merge_attention,
    permute,
    rms_norm,
    rotary,
    swiglu,
)  # fmt: skip

_MODULES = adamw, conv_silu, cross_entropy, grouped_matmul, merge_attention, permute, rms_norm, rotary, swiglu
KERNELS: Table = chained(*(module.TABLE for module in _MODULES))


def triton_table(ops: Ops) -> Table:
    """A dry run assumes that Triton works. Otherwise the first use finds out, so XSP_KERNELS=portable never does."""
    if not ops.holds_values:
        return KERNELS
    failures = cache(partial(_failures, ops))

    def reason(name: str, limits: Callable[..., str], kernels: Kernels, *arguments: object) -> str:
        if name not in (failed := failures()):
            return limits(kernels, *arguments)
        which = "its kernels" if len(failed) == len(KERNELS) else ", ".join(failed)
        kernels.explain(
            "Triton", f"it cannot compile {which}, so torch's operators run ({next(iter(failed.values()))})"
        )
        return NO_GAIN

    return {
        name: [replace(entry, unsupported_reason=partial(reason, name, entry.unsupported_reason)) for entry in entries]
        for name, entries in KERNELS.items()
    }


def _failures(ops: Ops) -> dict[str, str]:
    """Compile each kernel now, forward and backward: once a forward has run, its backward cannot fall back.

    These are the start-up check's calls, which then finds them compiled.
    """
    if launch.IMPORT_ERROR:
        return dict.fromkeys(KERNELS, _summary(launch.IMPORT_ERROR))
    kernels, failed = Kernels(ops, KERNELS, logs=False), {}
    for name in KERNELS:
        try:
            PROBES[name](kernels, lambda *shape: ops.zeros(shape, "bfloat16"))
        except Exception as error:  # Triton raises what it likes where it finds no C compiler or no driver.
            failed[name] = _summary(error)
    return failed


def _summary(error: Exception) -> str:
    """A compiler's message starts with the source, and ends with the cause."""
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
