"""Attention sinks: one learned score per head that takes part in every softmax, like a key whose value is zero.

The kernels never see the sinks. Forward applies them to a region's final output and log-sum-exp, and the backward
kernel accepts an output and a log-sum-exp that cover more keys than it is given.
"""

from xsp.api.ops import Ops, Tensor


def with_sinks(ops: Ops, out_THE: Tensor, lse_TH: Tensor, sinks_H: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 output and log-sum-exp of a softmax that also has the float32 sinks."""
    top_TH, kept_TH1 = ops.maximum(lse_TH, sinks_H), ops.reshape(ops.sigmoid(lse_TH - sinks_H), [*lse_TH.shape, 1])
    return ops.cast(out_THE, "float32") * kept_TH1, top_TH + ops.log(
        ops.exp(lse_TH - top_TH) + ops.exp(sinks_H - top_TH)
    )


def sinks_gradient(ops: Ops, dout_THE: Tensor, out_THE: Tensor, lse_TH: Tensor, sinks_H: Tensor) -> Tensor:
    """Return these queries' contribution to the gradient of the sinks, from the results of `with_sinks`."""
    delta_TH = ops.sum(ops.cast(dout_THE, "float32") * ops.cast(out_THE, "float32"), 2)
    return -ops.sum(ops.exp(sinks_H - lse_TH) * delta_TH, 0)
