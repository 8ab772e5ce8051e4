"""The code blocks of the manual's pages, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language, under=None, folder=ROOT / "docs"):
    """`under` is the heading of a section, to take only its blocks."""
    text = (folder / page).read_text(encoding="utf-8")
    if under:
        text = text[text.index(f"\n## {under}") + 1 :].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
