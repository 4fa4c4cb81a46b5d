"""The code in the manual's pages."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (CHECKOUT / page).read_text("utf-8"))
