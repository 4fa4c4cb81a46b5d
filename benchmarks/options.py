"""What the command line can change."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """None leaves a size to the row."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    layers: int | None = None
    tokens: int | None = None
    ranks: int = 2
    warmup: int = 1
    rounds: int = 3
    only: tuple[str, ...] = ()

    def among(self, contenders: Iterable[str]) -> list[str]:
        """Those that `only` leaves."""
        return [name for name in contenders if not self.only or name in self.only]
