"""Writes commands and paths as they can be pasted into this system's shell."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable


def quote(word: str) -> str:
    return _quote_for_windows(word) if sys.platform == "win32" else shlex.quote(word)


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def _quote_for_windows(word: str) -> str:
    """cmd knows only double quotes, and PowerShell needs them around commas and brackets too."""
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    # `list2cmdline` quotes only a word that has a space, so one is added and removed again.
    return '"' + subprocess.list2cmdline([f" {word}"]).removeprefix('" ')
