"""CANN's fused operators, as each framework must bind them. None has a gradient.

Every tensor that reaches one is within its documented limits and is not empty. It is also contiguous, unless stated
otherwise: CANN would copy it first, and a dry run would miss that pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping

from xsp.api.fused import NO_GAIN, broken_limit
from xsp.api.ops import FLOATS, Ops, Tensor, Tensors
from xsp_ascend.calls import AttentionCall

Entries = Mapping[str, tuple[Callable[..., object], Callable[..., str]]]
"""For each kernel, the `run` and the `unsupported_reason` of its `Fused`."""

HALVES = ("bfloat16", "float16")
BY_ROWS, BY_TERMS = 0, 2
"""CANN's group types: the groups cut the result's rows, or the axis that is summed over."""

MOST_MINDSPORE_TOKENS = 2**19
MINDSPORE_NAMES = {
    "attention": "FlashAttentionScore",
    "attention_backward": "FlashAttentionScoreGrad",
    "merge_attention": "Lerp",
    "conv_silu": "Conv1DExt",
    "conv_silu_backward": "Conv1DExt",
    "rms_norm": "RmsNorm",
    "centred_rms_norm": "RmsNorm",
    "add_rms_norm": "AddRmsNorm",
    "rotary": "RotaryPositionEmbedding",
    "swiglu": "Swiglu",
    "packed_swiglu": "Swiglu",
    "packed_swiglu_backward": "SwigluGrad",
    "top_experts": "SortExt",
    "sort_by_expert": "SortExt",
    "permute_tokens": "MoeTokenPermute",
    "combine_tokens": "MoeTokenUnpermute",
    "grouped_matmul": "GmmV2",
    "grouped_weight_gradient": "GmmV2",
    "softmax_loss": "LogSoftmaxExt",
    "parallel_softmax_loss": "LogSoftmaxExt",
    "adamw": "AdamW",
    "adamw_update": "AdamW",
}
"""Here, since a dry run names them where there is no MindSpore."""


class Operators(ABC):
    names: Mapping[str, str]
    """For each kernel, the framework's name of its main operator."""
    missing: Collection[str] = ()
    """The kernels for which the installed release of the framework lacks an operator."""
    most_tokens = 2**20
    """Queries, or keys, in one call of attention."""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensors:
        """The output, softmax_max and softmax_sum, in CANN's default layout."""

    @abstractmethod
    def attention_grad(self, dout: Tensor, qkv: Tensors, forward: Tensors, call: AttentionCall) -> Tensors:
        """The gradients of Q, K and V. `forward` has the three results of `attention`."""

    @abstractmethod
    def lerp_into(self, total: Tensor, end: Tensor, weight: Tensor) -> None:
        """Add `weight` x (`end` - `total`) to `total`, which may be a view. All are float32."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensors:
        """The output, and the float32 inverse root of each row's mean square. The weight may be float32."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> Tensors:
        """The results of `rms_norm` for the sum, then that sum. All inputs have one dtype."""

    @abstractmethod
    def rms_norm_grad(self, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Tensors:
        """The gradients of `x` and of the weight. The second may be float32."""

    @abstractmethod
    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Of [1, T, H, D] and tables of [1, T, 1, D] within [-1, 1], in the mode that pairs the two halves."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor, axis: int) -> Tensor:
        """Of a matrix whose first half along `axis` is the gate."""

    @abstractmethod
    def swiglu_grad(self, dy: Tensor, gate_up: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def silu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def silu_grad(self, dy: Tensor, x: Tensor) -> Tensor: ...

    @abstractmethod
    def depthwise_conv(self, x_1CT: Tensor, taps_C1W: Tensor) -> Tensor:
        """`conv1d` with a group for each channel, and W - 1 zeros on both sides."""

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor:
        """Of each row of a matrix."""

    @abstractmethod
    def scatter_into(self, target_TV: Tensor, columns_T1: Tensor, values_T1: Tensor) -> None:
        """Overwrite one element of each row. The columns are int64."""

    @abstractmethod
    def permute(self, x_TC: Tensor, choices_TK: Tensor) -> Tensors:
        """The rows in the stable order of the choices, and for each flattened choice its int32 row."""

    @abstractmethod
    def permute_grad(self, drows_RC: Tensor, choices_TK: Tensor, rows_R: Tensor) -> Tensor: ...

    @abstractmethod
    def unpermute(self, rows_RC: Tensor, rows_R: Tensor, shares_TK: Tensor) -> Tensor:
        """Each token's weighted sum of its rows. The shares have the dtype of the rows."""

    @abstractmethod
    def unpermute_grad(self, dy_TC: Tensor, rows_RC: Tensor, rows_R: Tensor, shares_TK: Tensor) -> Tensors:
        """The gradients of the rows and of the shares."""

    @abstractmethod
    def grouped_matmul(self, a: Tensor, b: Tensor, ends: Tensor, group_type: int) -> Tensor:
        """A `fused_routing.Product`, with int64 ends. CANN reads from the strides which operand is transposed."""


def unsupported(ops: Ops, x: Tensor, limits: Mapping[str, bool] | None = None) -> str:
    """The first broken one of an operator's own `limits`, after those that all have for their main input."""
    dtype = ops.dtype(x)
    common = {NO_GAIN: all(x.shape), f"CANN takes no {dtype}": dtype in FLOATS}
    return broken_limit(common) or broken_limit(limits or {})
