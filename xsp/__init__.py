"""Long-sequence language model training on NVIDIA and Ascend hardware, from one model definition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xsp.comm.gradients import sum_gradients
    from xsp.comm.mesh import init
    from xsp.comm.whole import gather_tokens
    from xsp.errors import InputError, ShapeError, XspError
    from xsp.layout.pack import pack
    from xsp.nn.log_probs import document_log_probs, log_probs
    from xsp.nn.loss import cross_entropy
    from xsp.sequence.attention import attention

__all__ = [
    "InputError",
    "ShapeError",
    "XspError",
    "attention",
    "cross_entropy",
    "document_log_probs",
    "gather_tokens",
    "init",
    "log_probs",
    "pack",
    "sum_gradients",
]

# Loaded on first use, so that `xsp --help` does not wait for NumPy.
_HOMES = {
    "InputError": "xsp.errors",
    "ShapeError": "xsp.errors",
    "XspError": "xsp.errors",
    "attention": "xsp.sequence.attention",
    "cross_entropy": "xsp.nn.loss",
    "document_log_probs": "xsp.nn.log_probs",
    "gather_tokens": "xsp.comm.whole",
    "init": "xsp.comm.mesh",
    "log_probs": "xsp.nn.log_probs",
    "pack": "xsp.layout.pack",
    "sum_gradients": "xsp.comm.gradients",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'xsp' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
