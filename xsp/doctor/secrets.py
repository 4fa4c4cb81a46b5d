"""Keeping secrets out of a report, which users paste into bug trackers."""

import os
import re

_HIDDEN = "<hidden>"

_NAME = re.compile(r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTH|(^|_)(API|ACCESS)?KEY(_|$)", re.IGNORECASE)
_VALUE = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # the user and password of a URL
    r"|(?:(?<=token=)|(?<=password=)|(?<=secret=)|(?<=key=))[^&\s]+"
    r"|\b(?:hf_|ghp_|github_pat_|sk-|AKIA)[A-Za-z0-9_-]{16,}"
)
_SHORTEST = 8
"""A shorter value, such as the "false" of TOKENIZERS_PARALLELISM, would be found in innocent text."""


def shown(name: str, value: str) -> str:
    """A variable's value as it may be printed."""
    return _HIDDEN if _NAME.search(name) else scrubbed(value)


def scrubbed(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST and _NAME.search(name):
            text = text.replace(value, _HIDDEN)
    return _VALUE.sub(_HIDDEN, text)
