"""PEFT's `rank_pattern` and `alpha_pattern`, which give some modules another rank or alpha."""

import re
from collections.abc import Iterable

from xsp.errors import InputError


def matching_pattern(patterns: Iterable[str], name: str) -> str | None:
    """Return the first regular expression that matches the end of a dotted name, as PEFT does."""
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return pattern
        except re.error as error:
            raise InputError(f"The LoRA pattern {pattern!r} is not a valid regular expression: {error}.") from None
    return None
