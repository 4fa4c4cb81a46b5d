"""The gated delta rule on flash-linear-attention's Triton kernels, where that package is installed.

Only its public function is called. So backward runs forward again, and nothing is kept but the first and last state.
"""

import re
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from xsp.api.chunkwise import DeltaInputs
from xsp.api.kernels import Kernels
from xsp.api.ops import Tensor, Tensors
from xsp.layout.shard import Ints

_OPERATOR = "chunk_gated_delta_rule"
_OLDEST = (0, 5, 2)
_WIDEST_KEY = 256


class FlaKernels(Kernels):
    def delta_forward(self, inputs: DeltaInputs, bounds: Ints, state_HDE: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self._fla_takes(inputs):
            return super().delta_forward(inputs, bounds, state_HDE)
        self.ran("delta_rule", _OPERATOR)
        out_THE, *last = self._scan(inputs, bounds, state_HDE)
        if state_HDE is None:
            # It would give a state for every document, and none is needed.
            heads, width = out_THE.shape[1:]
            return out_THE, self.ops.zeros([0, heads, inputs.k_TKD.shape[2], width], "float32")
        return out_THE.float(), torch.stack([state_HDE, *last])

    def delta_backward(
        self, dout_THE: Tensor, inputs: DeltaInputs, bounds: Ints, states_NHDE: Tensor, dstate_HDE: Tensor | None
    ) -> DeltaInputs:
        if not self._fla_takes(inputs):
            return super().delta_backward(dout_THE, inputs, bounds, states_NHDE, dstate_HDE)
        self.ran("delta_rule_backward", _OPERATOR)
        first = states_NHDE[0] if len(states_NHDE) else None
        grads = [dout_THE] if dstate_HDE is None else [dout_THE, dstate_HDE]
        _, pullback = self.ops.vjp(lambda *xs: self._scan(DeltaInputs(*xs), bounds, first)[: len(grads)], inputs)
        return DeltaInputs(*pullback(grads))

    def _scan(self, inputs: DeltaInputs, bounds: Ints, state_HDE: Tensor | None) -> Tensors:
        """The output, and the last state if a first is given."""
        q, k, v, decay, beta = (x.unsqueeze(0) for x in inputs)
        several = len(bounds) > 2
        out, last = getattr(import_module("fla.ops.gated_delta_rule"), _OPERATOR)(
            q,
            k,
            v,
            g=decay,
            beta=beta,
            initial_state=None if state_HDE is None else state_HDE.unsqueeze(0),
            output_final_state=state_HDE is not None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self.ops.from_numpy(bounds) if several else None,
            # Without this copy it would read the bounds back, and wait for the card.
            cu_seqlens_cpu=torch.tensor(bounds) if several else None,
        )
        return [out.squeeze(0)] if last is None else [out.squeeze(0), last.squeeze(0)]

    def _fla_takes(self, inputs: DeltaInputs) -> bool:
        if inputs.k_TKD.dtype == torch.float32:
            why = "would round float32 to TF32"
        elif inputs.k_TKD.shape[2] > _WIDEST_KEY:
            why = f"takes keys of width {_WIDEST_KEY} at most"
        elif not (why := self._unusable):
            return True
        self.decline("delta_rule", f"flash-linear-attention {why}")
        return False

    @cached_property
    def _unusable(self) -> str:
        """Why this installation cannot run it, if so. Most models have no delta rule, so that must not stop a run."""
        if not find_spec("fla"):
            return "is not installed (it is in xsp's extra 'cuda')"
        try:
            if _release(import_module("fla")) < _OLDEST:
                return f"is older than {'.'.join(map(str, _OLDEST))}"
            import_module("fla.ops.gated_delta_rule")
            hopper, triton = import_module("fla.utils").IS_NVIDIA_HOPPER, _release(import_module("triton"))
        except Exception as error:  # Triton raises what it likes where it finds no compiler or no driver.
            return f"cannot be imported ({type(error).__name__}: {error})"
        if hopper and (3, 4) <= triton < (3, 7, 1) and not find_spec("tilelang"):
            return "needs Triton 3.7.1 or tilelang for its backward on a Hopper GPU"
        return ""


def _release(module: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", module.__version__)[:3]))
