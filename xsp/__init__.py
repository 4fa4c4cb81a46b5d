"""Long-sequence language model training on NVIDIA and Ascend hardware, from one model definition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xsp.comm.gradients import sum_gradients
    from xsp.comm.replicated import gather_tokens
    from xsp.comm.startup import init
    from xsp.commands.fit import fit
    from xsp.errors import InputError, ShapeError, XspError
    from xsp.layout.pack import pack
    from xsp.nn.loss import cross_entropy, document_log_probs, log_probs
    from xsp.run.callbacks import Callback
    from xsp.run.driven import Trainer
    from xsp.sequence.attention import attention

__all__ = [
    "Callback",
    "InputError",
    "ShapeError",
    "Trainer",
    "XspError",
    "attention",
    "cross_entropy",
    "document_log_probs",
    "fit",
    "gather_tokens",
    "init",
    "log_probs",
    "pack",
    "sum_gradients",
]

# Each name is imported on first use, so that `xsp --help` does not have to import NumPy.
_MODULES = {
    "Callback": "xsp.run.callbacks",
    "InputError": "xsp.errors",
    "ShapeError": "xsp.errors",
    "Trainer": "xsp.run.driven",
    "XspError": "xsp.errors",
    "attention": "xsp.sequence.attention",
    "cross_entropy": "xsp.nn.loss",
    "document_log_probs": "xsp.nn.loss",
    "fit": "xsp.commands.fit",
    "gather_tokens": "xsp.comm.replicated",
    "init": "xsp.comm.startup",
    "log_probs": "xsp.nn.loss",
    "pack": "xsp.layout.pack",
    "sum_gradients": "xsp.comm.gradients",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'xsp' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
