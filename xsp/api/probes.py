"""The probes of the start-up check: a small forward and backward call of every kernel."""

from collections.abc import Callable
from functools import partial

import numpy as np

from xsp.api.kernels import AdamStep, Kernels
from xsp.api.ops import Ops, Tensor, Tensors
from xsp.api.portable.delta_rule import DeltaInputs
from xsp.api.portable.moe import Permutation, sort_by_expert
from xsp.api.portable.pointwise import GLUSpec, QKVSpec
from xsp.layout.segments import Segments
from xsp.layout.shard import Ints

# Causal, sliding-window and non-causal attention over several documents, one of which has more keys than queries.
_QUERIES, _KEYS = np.array([0, 37, 38, 96]), np.array([0, 69, 70, 128])
_SEGMENTS = (Segments(_QUERIES, _KEYS), Segments(_QUERIES, _KEYS, behind=9), Segments(_QUERIES, _KEYS, ahead=None))
_SCALE = 0.2
_COUNTS = np.array([37, 0, 1, 58, 0])
_STEP = AdamStep(3, 0.1, (0.8, 0.9), 0.05, 0.3)
_ONE_DOCUMENT, _DOCUMENTS = np.array([0, 96]), np.array([0, 70, 71, 96])

Randn = Callable[..., Tensor]
"""Returns a random tensor of the given shape in the dtype under test. Every implementation gets the same tensors."""


def _attention_inputs(randn: Randn) -> tuple[Tensor, Tensor, Tensor]:
    return randn(96, 4, 64), randn(128, 2, 64), randn(128, 2, 64)


def _attention(kernels: Kernels, randn: Randn) -> Tensors:
    inputs = _attention_inputs(randn)
    return [x for segments in _SEGMENTS for x in kernels.attention_forward(*inputs, segments, _SCALE)]


def _attention_backward(kernels: Kernels, randn: Randn) -> Tensors:
    """Use the portable forward, so that an error in the fused forward is not also reported for the backward."""
    inputs, dout, portable = _attention_inputs(randn), randn(96, 4, 64), Kernels(kernels.ops)
    results: list[Tensor] = []
    for segments in _SEGMENTS:
        out, lse = portable.attention_forward(*inputs, segments, _SCALE)
        results += kernels.attention_backward(dout, *inputs, out, lse, segments, _SCALE)
    return results


def _delta_inputs(ops: Ops, randn: Randn) -> tuple[DeltaInputs, Tensor]:
    """Return the inputs and an initial state. The decay is slow, so that the state still affects the result."""
    decay, state = ops.sigmoid(ops.cast(randn(96, 4), "float32")) * -0.05, ops.cast(randn(4, 64, 64), "float32")
    return DeltaInputs(randn(96, 2, 64), randn(96, 2, 64), randn(96, 4, 64), decay, ops.sigmoid(randn(96, 4))), state


def _delta_rule(kernels: Kernels, randn: Randn) -> Tensors:
    inputs, first = _delta_inputs(kernels.ops, randn)
    out, states = kernels.delta_forward(inputs, _ONE_DOCUMENT, first)
    last = kernels.ops.narrow(states, 0, range(states.shape[0])[-1:])
    return [out, last, kernels.delta_forward(inputs, _DOCUMENTS, None)[0]]


def _delta_rule_backward(kernels: Kernels, randn: Randn) -> Tensors:
    """Use the forward of the kernels under test, because each implementation chooses which states it saves."""
    (inputs, first), dout = _delta_inputs(kernels.ops, randn), randn(96, 4, 64)
    dlast = kernels.ops.cast(randn(*first.shape), "float32")
    results: list[Tensor] = []
    for bounds, state, dstate in ((_ONE_DOCUMENT, first, dlast), (_DOCUMENTS, None, None)):
        results += kernels.delta_backward(dout, inputs, bounds, kernels.delta_forward(inputs, bounds, state)[1], dstate)
    return results


def _outputs_and_grads(kernels: Kernels, randn: Randn, function: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
    outputs, pullback = kernels.ops.vjp(function, inputs)
    return [*outputs, *pullback([randn(*y.shape) for y in outputs])]


def _output_and_grads(kernels: Kernels, randn: Randn, function: Callable[..., Tensor], *inputs: Tensor) -> Tensors:
    return _outputs_and_grads(kernels, randn, lambda *xs: [function(*xs)], *inputs)


def _rms_norm(kernels: Kernels, randn: Randn) -> Tensors:
    return _output_and_grads(kernels, randn, partial(kernels.rms_norm, eps=0.25), randn(33, 128), randn(128))


def _rope_tables(ops: Ops, rotary_dim: int) -> tuple[Tensor, Tensor]:
    angles = np.tile(np.arange(33 * rotary_dim // 2, dtype=np.float32).reshape(33, 1, rotary_dim // 2), 2)
    return ops.from_numpy(np.cos(angles)), ops.from_numpy(np.sin(angles))


def _rotary(kernels: Kernels, randn: Randn) -> Tensors:
    cos, sin = _rope_tables(kernels.ops, 64)
    return _output_and_grads(kernels, randn, lambda x: kernels.rotary(x, cos, sin), randn(33, 4, 64))


def _swiglu(kernels: Kernels, randn: Randn) -> Tensors:
    return _output_and_grads(kernels, randn, kernels.swiglu, randn(33, 128), randn(33, 128))


def _choose_experts(kernels: Kernels, randn: Randn) -> Tensors:
    return _routing_maps(kernels, randn, kernels.choose_experts)


def _routing_maps(kernels: Kernels, randn: Randn, choose: Callable[..., Ints]) -> Tensors:
    choices = (choose(randn(33, 32) - 2.0, 4, *groups) for groups in ((1, 1), (8, 3)))
    return [kernels.ops.from_numpy(np.eye(32, dtype=np.float32)[indices].sum(1)) for indices in choices]


def _grouped_matmul(kernels: Kernels, randn: Randn) -> Tensors:
    return _output_and_grads(
        kernels, randn, lambda x, weight: kernels.grouped_matmul(x, weight, _COUNTS), randn(96, 64), randn(5, 32, 64)
    )


def _softmax_loss(kernels: Kernels, randn: Randn) -> Tensors:
    return kernels.softmax_loss(randn(33, 200), np.arange(33) * 6)


def _adamw(kernels: Kernels, randn: Randn) -> Tensors:
    weight, grad, exp_avg, root = (randn(300) for _ in range(4))
    before = kernels.ops.copy(weight)
    after, *moments = kernels.adamw(weight, grad, exp_avg, root * root, _STEP)
    return [after - before, *moments]


def _merge_attention(kernels: Kernels, randn: Randn) -> Tensors:
    ops = kernels.ops
    totals = [ops.copy(ops.cast(randn(40, 4, *width), "float32")) for width in ((64,), ())]
    total, total_lse = (ops.narrow(x, 0, range(7, 40)) for x in totals)
    kernels.merge_attention(total, total_lse, randn(33, 4, 64), ops.cast(randn(33, 4), "float32"))
    return totals


def _conv_silu(kernels: Kernels, randn: Randn) -> Tensors:
    return [kernels.conv_silu_forward(randn(96, 128), randn(128, 4), bounds) for bounds in (_ONE_DOCUMENT, _DOCUMENTS)]


def _conv_silu_backward(kernels: Kernels, randn: Randn) -> Tensors:
    return kernels.conv_silu_backward(randn(96, 128), randn(96, 128), randn(128, 4), _DOCUMENTS, True)


def _centred_rms_norm(kernels: Kernels, randn: Randn) -> Tensors:
    return _output_and_grads(kernels, randn, partial(kernels.centred_rms_norm, eps=0.25), randn(33, 128), randn(128))


def _add_rms_norm(kernels: Kernels, randn: Randn) -> Tensors:
    x, branch, weight = randn(33, 128), randn(33, 128), randn(128)
    results: list[Tensor] = []
    for centred in (False, True):
        norm = partial(kernels.add_rms_norm, eps=0.25, centred=centred)
        results += _outputs_and_grads(kernels, randn, norm, x, branch, weight)
        results += _outputs_and_grads(kernels, randn, lambda x, weight, norm=norm: norm(x, None, weight), x, weight)
    return results


def _gated_rms_norm(kernels: Kernels, randn: Randn) -> Tensors:
    return _output_and_grads(
        kernels, randn, partial(kernels.gated_rms_norm, eps=0.25), randn(33, 128), randn(33, 128), randn(128)
    )


def _qk_norm_rotary(kernels: Kernels, randn: Randn) -> Tensors:
    """Test the variants of Qwen3, of Qwen3.5, and of ChatGLM (no QK-norm), the last with a YaRN scale."""

    def results(spec: QKVSpec, rotary_dim: int) -> Tensors:
        tables, norms = _rope_tables(kernels.ops, rotary_dim), [randn(64), randn(64)] if spec.eps else []
        return _outputs_and_grads(
            kernels,
            randn,
            lambda x, *norms: kernels.qk_norm_rotary(x, norms, *tables, spec),
            randn(33, sum(spec.widths)),
            *norms,
        )

    return [
        *results(QKVSpec(4, 2, 64, eps=0.25), 64),
        *results(QKVSpec(4, 2, 64, gated=True, eps=0.25, centred=True), 16),
        *results(QKVSpec(4, 2, 64, interleaved=True, scale=1.25), 32),
    ]


def _packed_swiglu(kernels: Kernels, randn: Randn) -> Tensors:
    return [kernels.packed_swiglu_forward(randn(33, 256))]


def _packed_swiglu_backward(kernels: Kernels, randn: Randn) -> Tensors:
    return kernels.packed_swiglu_backward(randn(33, 128), randn(33, 256), True)


_GLUS = GLUSpec(1.6, cubic=0.04), GLUSpec(1.7, limit=1.3, offset=1.0)


def _packed_glu(kernels: Kernels, randn: Randn) -> Tensors:
    return [kernels.packed_glu_forward(randn(33, 256), spec) for spec in _GLUS]


def _packed_glu_backward(kernels: Kernels, randn: Randn) -> Tensors:
    return [x for spec in _GLUS for x in kernels.packed_glu_backward(randn(33, 128), randn(33, 256), spec, True)]


def _top_experts(kernels: Kernels, randn: Randn) -> Tensors:
    return _routing_maps(kernels, randn, lambda *arguments: kernels.ops.to_numpy(kernels.top_experts(*arguments)))


def _choices(ops: Ops) -> Tensor:
    """Route each token to 3 of 8 experts. The last expert gets no tokens."""
    return ops.from_numpy(np.random.default_rng(0).random((33, 7)).argsort(1)[:, :3])


def _sort_by_expert(kernels: Kernels, randn: Randn) -> Tensors:
    return kernels.sort_by_expert(_choices(kernels.ops), 8)


def _permutation(ops: Ops) -> Permutation:
    return sort_by_expert(ops, _choices(ops), 8)


def _permute_tokens(kernels: Kernels, randn: Randn) -> Tensors:
    return _output_and_grads(
        kernels, randn, partial(kernels.permute_tokens, permutation=_permutation(kernels.ops)), randn(33, 64)
    )


def _combine_tokens(kernels: Kernels, randn: Randn) -> Tensors:
    combine = partial(kernels.combine_tokens, permutation=_permutation(kernels.ops))
    return _output_and_grads(kernels, randn, combine, randn(99, 64), kernels.ops.cast(randn(33, 3), "float32"))


def _grouped_weight_gradient(kernels: Kernels, randn: Randn) -> Tensors:
    written, added = randn(5, 32, 64), kernels.ops.cast(randn(5, 32, 64), "float32")
    for out in (written, added):
        kernels.grouped_weight_gradient(out, randn(96, 32), randn(96, 64), _COUNTS, out is added)
    return [written, added]


def _parallel_softmax_loss(kernels: Kernels, randn: Randn) -> Tensors:
    return kernels.parallel_softmax_loss(randn(33, 200), np.arange(33) * 9 - 45, lambda lse: lse + 0.5)


def _adamw_update(kernels: Kernels, randn: Randn) -> Tensors:
    ops, out = kernels.ops, randn(303)
    weight, exp_avg, root = (ops.cast(randn(300), "float32") for _ in range(3))
    before, own = ops.copy(weight), ops.narrow(out, 0, range(3, 303))
    after, *moments = kernels.adamw_update(weight, randn(300), exp_avg, root * root, _STEP, 0.5, own)
    return [after - before, *moments, out]


PROBES: dict[str, Callable[[Kernels, Randn], Tensors]] = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "merge_attention": _merge_attention,
    "delta_rule": _delta_rule,
    "delta_rule_backward": _delta_rule_backward,
    "conv_silu": _conv_silu,
    "conv_silu_backward": _conv_silu_backward,
    "rms_norm": _rms_norm,
    "centred_rms_norm": _centred_rms_norm,
    "add_rms_norm": _add_rms_norm,
    "gated_rms_norm": _gated_rms_norm,
    "rotary": _rotary,
    "qk_norm_rotary": _qk_norm_rotary,
    "swiglu": _swiglu,
    "packed_swiglu": _packed_swiglu,
    "packed_swiglu_backward": _packed_swiglu_backward,
    "packed_glu": _packed_glu,
    "packed_glu_backward": _packed_glu_backward,
    "choose_experts": _choose_experts,
    "top_experts": _top_experts,
    "sort_by_expert": _sort_by_expert,
    "permute_tokens": _permute_tokens,
    "combine_tokens": _combine_tokens,
    "grouped_matmul": _grouped_matmul,
    "grouped_weight_gradient": _grouped_weight_gradient,
    "softmax_loss": _softmax_loss,
    "parallel_softmax_loss": _parallel_softmax_loss,
    "adamw": _adamw,
    "adamw_update": _adamw_update,
}
FLOAT32_ONLY = ("adamw", "choose_experts", "top_experts", "sort_by_expert")
