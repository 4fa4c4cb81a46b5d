"""A test run that finds out whether a model supports sequence parallelism. A list of layers would never be complete.

A model supports it if tokens interact only in the attention function, and if only `position_ids` carries their
positions. The test runs a few tokens through the model, with an attention function that does not mix tokens. One token
is NaN, which must not spread to other tokens. Two "twin" tokens have the same id and position, and their activations
must stay equal. The error names the first module that breaks either rule.

The NaN test is repeated in training mode. The twins are not compared there, because dropout can make them differ.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from xsp.api.ops import Tensor
from xsp.errors import InputError
from xsp_torch.transformers.attention import SINKS, MaskSpec, inputs
from xsp_torch.transformers.router_loss import router_loss_settings

_IDS = (11, 12, 13, 14, 15, 16, 17, 18, 19, 12, 20)
_POSITIONS = (0, 3, 4, 5, 6, 7, 8, 0, 1, 3, 2)
_TWINS, _POISONED = [1, 9], 5
_KNOWN_TENSORS = ("position_ids", "cache_position", SINKS)


class ModelTraits(NamedTuple):
    """What the test run finds out about a supported model."""

    plain_logits: bool
    """Whether the logits are the LM head's output, without scaling or capping."""
    router_loss: tuple[float, int] | None
    """The weight and the top-k of the load-balancing loss, if the model has one."""


def probe_model(model: Any, base: Any, device: Any) -> ModelTraits:
    """Reject an unsupported model, and return the traits of a supported one."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _restoring(model):
        probe = _ModelProbe(model, base, device)
        try:
            model.eval()
            probe.check_token_independence({})
            traits = probe.traits()
            model.train()
            # Copy the buffers, since running statistics would keep the NaN. Skip integer matrices: they are quantized
            # weights, which are too large to copy.
            buffers = {name: x.clone() for name, x in model.named_buffers() if x.is_floating_point() or x.ndim < 2}
            probe.check_token_independence(buffers)
            return traits
        except InputError:
            raise
        except Exception as error:
            if f"{MaskSpec.__name__!r} object" in str(error):
                raise probe.error("uses a [tokens, tokens] attention mask, which xsp never builds") from error
            raise probe.error(f"fails with xsp's attention ({type(error).__name__}: {error})") from error


@contextmanager
def _restoring(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _ModelProbe:
    """Runs the test tokens through a model, and tracks the current module for the error message."""

    def __init__(self, model: Any, base: Any, device: Any) -> None:
        self._model, self._base, self._running = model, base, [base]
        self._names = {module: name for name, module in base.named_modules()}
        self._ids = torch.tensor(_IDS, device=device) % base.config.get_text_config().vocab_size
        self._rounded_apart = False
        """Whether a kernel has rounded the twins differently. Later layers may then widen the gap."""

    def error(self, fault: str) -> InputError:
        module = self._running[-1]
        part = "its forward" if module is self._base else f"{self._names[module]} ({type(module).__name__})"
        return InputError(f"{type(self._base).__name__} does not support sequence parallelism, because {part} {fault}.")

    def check_token_independence(self, buffers: dict[str, Tensor]) -> None:
        """Raise if the NaN spreads or the twins differ. `buffers` replace the model's buffers during the run."""

        def poison(_: Any, __: Any, rows: Tensor) -> Tensor:
            return rows.index_fill(-2, self._ids.new_tensor([_POISONED]), torch.nan)

        def enter(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
            self._inspect([*arguments, *keywords.values()])
            self._running.append(module)

        def leave(_: Any, __: Any, output: Any) -> None:
            self._inspect(output)
            self._running.pop()

        with ExitStack() as hooks:
            hooks.enter_context(self._base.get_input_embeddings().register_forward_hook(poison))
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            arguments = inputs(self._ids, self._ids.new_tensor(_POSITIONS), self._attend)
            torch.func.functional_call(self._model, buffers, (), arguments)

    def traits(self) -> ModelTraits:
        """Inspect the model's output, and check that its positions start at 0."""
        arguments = inputs(self._ids, torch.arange(len(_IDS), device=self._ids.device), self._attend)
        made: list[Tensor] = []

        def enlarge(_: Any, __: Any, logits: Tensor) -> Tensor:
            """Scale the logits up, because a soft cap would leave small logits almost unchanged."""
            made.append(logits * (100 / logits.abs().max().clamp(min=0.01)))
            return made[-1].clone()

        with self._base.get_output_embeddings().register_forward_hook(enlarge, prepend=True):
            output, by_itself = self._model(**arguments), self._model(**arguments | {"position_ids": None}).logits
        logits = output.logits
        if _gap(logits, by_itself) > 8 * _rounding(logits):
            raise self.error("does not count positions from 0")
        plain = len(made) == 2 and torch.equal(made[0].float(), logits.float())
        return ModelTraits(plain, router_loss_settings(self._base, output, len(_IDS)))

    def _attend(self, _: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        if not len(q) == len(k) == len(_IDS):
            raise self.error("attends to keys that are not tokens of the sequence")
        for name, value in options.items():
            if (name == "softcap" and value) or (torch.is_tensor(value) and name not in _KNOWN_TENSORS):
                raise self.error(f"changes attention's scores through {name!r}, which xsp's attention does not support")
        if not (isinstance(mask, MaskSpec) and self._is_causal(mask)):
            raise self.error("has a mask other than the causal one, with or without a sliding window")
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return v + (q * k.cos()).mean(2, keepdim=True).to(v.dtype)

    def _is_causal(self, mask: MaskSpec) -> bool:
        if mask.window not in (None, getattr(mask.arguments["config"], "sliding_window", None)):
            return False
        if mask.arguments.get("use_vmap"):  # The model has added a rule of its own.
            return False
        positions = torch.arange(len(_IDS), device=self._ids.device)
        seen = mask.arguments["mask_function"](positions[0], positions[0], positions[:, None], positions[None])
        behind = positions[:, None] - positions[None]
        return bool((seen == (behind >= 0) & (behind < (mask.window or len(_IDS)))).all())

    def _inspect(self, values: Any) -> None:
        if isinstance(values, list | tuple | dict):
            for value in values.values() if isinstance(values, dict) else values:
                self._inspect(value)
        elif torch.is_tensor(values) and values.is_floating_point() and values.shape[:2] == (1, len(_IDS)):
            if any(row.isnan().any() for token, row in enumerate(values[0]) if token != _POISONED):
                raise self.error("mixes tokens outside xsp's attention")
            gap = 0.0 if self._model.training else _gap(*values[0, _TWINS])
            if gap > (0.25 if self._rounded_apart else _rounding(values)):
                raise self.error("depends on a token's neighbours or its index in the row, not on position_ids")
            self._rounded_apart |= gap > 1e-5


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first.float() - second.float()).norm() / first.float().norm())


def _rounding(x: Tensor) -> float:
    return max(float(torch.finfo(x.dtype).eps), 1e-3)
