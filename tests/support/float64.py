"""Attention and the loss as their definitions give them, in float64, with their gradients."""

import numpy as np

from xsp.testing.reference import attention

__all__ = ["attention", "cross_entropy", "log_probs", "visible"]


def visible(lengths, window=None, causal=True):
    """[queries, keys], true where a key is seen."""
    document = np.repeat(np.arange(len(lengths)), lengths)
    distance = np.subtract.outer(np.arange(len(document)), np.arange(len(document)))
    seen = np.equal.outer(document, document)
    return seen & ((distance >= 0) | (not causal)) & (abs(distance) < (window or np.inf))


def log_probs(hidden, weight, targets, upstream):
    """With the gradients of their sum, weighed by `upstream`."""
    hidden, weight = hidden.astype(np.float64), weight.astype(np.float64)
    logits = hidden @ weight.T
    logits -= logits.max(1, keepdims=True)
    log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    chosen = np.equal.outer(targets, np.arange(len(weight)))
    dlogits = (chosen - np.exp(log_p)) * ((targets != -100) * upstream)[:, None]
    return {"log_probs": (log_p * chosen).sum(1), "dhidden": dlogits @ weight, "dweight": dlogits.T @ hidden}


def cross_entropy(hidden, weight, targets, total):
    found = log_probs(hidden, weight, targets, -1 / total)
    return {"loss": -found.pop("log_probs").sum() / total, **found}
