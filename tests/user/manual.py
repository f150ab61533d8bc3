"""Reads the manual's examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language, section=None):
    """The examples on a page, or in the section that has this second-level heading."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
