"""XSP_KERNELS, which turns off all fused kernels or some of them, and what it costs to turn one off."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import MethodType

from xsp.api.fused import METHODS, PORTABLE
from xsp.api.kernels import Kernels
from xsp.errors import InputError, unknown

_PASSES = "Its portable version makes several passes over memory instead of one, so steps are somewhat slower."
_SEPARATE = "Its parts then run as separate kernels, so steps are slightly slower."
_ON_HOST = "Routing then runs on the host, which has to wait for the device in every MoE layer."
_PER_EXPERT = "Each expert then needs its own matmul, which is much slower if a rank has many experts."
_LOGITS = "The loss then keeps float32 copies of the logits, which costs time and memory with a large vocabulary."
COSTS = {
    "attention": "Attention then runs as a Python loop over chunks, which is many times slower on long sequences.",
    "delta_rule": "The gated delta rule then launches many small operators, so its layers are several times slower.",
    **dict.fromkeys(("merge_attention", "conv_silu", "rms_norm", "rotary", "swiglu", "adamw"), _PASSES),
    "packed_glu": _PASSES,
    **dict.fromkeys(("permute_tokens", "combine_tokens"), _PASSES),
    **dict.fromkeys(("centred_rms_norm", "add_rms_norm", "gated_rms_norm", "qk_norm_rotary"), _SEPARATE),
    **dict.fromkeys(("packed_swiglu", "adamw_update"), _SEPARATE),
    **dict.fromkeys(("choose_experts", "top_experts", "sort_by_expert"), _ON_HOST),
    **dict.fromkeys(("grouped_matmul", "grouped_weight_gradient"), _PER_EXPERT),
    **dict.fromkeys(("softmax_loss", "parallel_softmax_loss"), _LOGITS),
}
"""Maps each name that XSP_KERNELS can turn off to what that costs."""


def forward_of(kernel: str) -> str:
    """Return the name that a kernel shares with its backward. The two are turned off together, as they share state."""
    return kernel.removesuffix("_backward")


@dataclass(frozen=True)
class KernelChoice:
    """The value of XSP_KERNELS: `fused`, `portable`, or kernels to turn off, such as `-rotary,-swiglu`."""

    portable: bool = False
    off: frozenset[str] = frozenset()

    @classmethod
    def from_environment(cls) -> "KernelChoice":
        items = [item.strip() for item in os.environ.get("XSP_KERNELS", "").split(",")]
        off = set()
        for item in (item for item in items if item not in ("", "fused", PORTABLE)):
            if item in METHODS:
                raise InputError(f"XSP_KERNELS names {item} without a minus sign. To turn it off, write -{item}.")
            if not (item.startswith("-") and item[1:] in METHODS):
                raise unknown("XSP_KERNELS", item, ["fused", PORTABLE, *(f"-{name}" for name in COSTS)])
            off.add(forward_of(item[1:]))
        if {"fused", PORTABLE} <= set(items):
            raise InputError("XSP_KERNELS has both fused and portable. Choose one.")
        return cls(PORTABLE in items, frozenset(off))

    def turn_off(self, kernels: Kernels) -> None:
        """Make the portable version run for each kernel in `off`, whether it is in the table or is an override."""
        table = dict(kernels.fused)
        for name in (name for name in METHODS if forward_of(name) in self.off):
            if kernels.overrides(name):
                setattr(kernels, METHODS[name], MethodType(getattr(Kernels, METHODS[name]), kernels))
            if name in table:
                table[name] = [
                    entry if entry.operator == PORTABLE else replace(entry, unsupported_reason=_turned_off)
                    for entry in table[name]
                ]
        kernels.fused = table

    def advice(self, failed: Iterable[str]) -> str:
        """Return how to turn off the `failed` kernels as well as those that are already off, and what that costs."""
        names = sorted(set(map(forward_of, failed)))
        value = ",".join(f"-{name}" for name in sorted({*self.off, *names}))
        setting = f"Set XSP_KERNELS={value} to turn off {', '.join(names)} and keep the other fused kernels."
        if len(names) == 1:
            return f"{setting} {COSTS[names[0]]}"
        return "\n".join([setting, *(f"- {name}: {COSTS[name]}" for name in names)])


def _turned_off(*arguments: object) -> str:
    return "XSP_KERNELS turns it off"
