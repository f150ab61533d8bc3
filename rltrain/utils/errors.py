"""Errors with a self-contained message, which the command prints without a traceback."""

import difflib
import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from rltrain.utils.redaction import redacted

# A frame in these libraries is never the cause of a user's error, so `describe` does not point to it.
_CALLERS = re.compile(r"-packages[/\\](hydra|omegaconf|torch|ray|numpy|gymnasium[/\\]envs[/\\]registration)")
_STANDARD_LIBRARY = os.path.dirname(traceback.__file__) + os.sep


class RltrainError(Exception):
    """The base of every failure that rltrain explains itself."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class SettingError(RltrainError, ValueError):
    """A setting was refused. `key` is an argument's name, which the config layer extends to a full key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {redacted(self.problem)}"


class EnvError(RltrainError):
    """An env raised, died, hung or broke its contract."""


class ActorError(EnvError):
    """A Ray actor failed. The learner took none of its broken steps, so it can still save."""


class DivergedError(RltrainError, ValueError):
    """Training produced NaN or infinity."""


class OutOfTimeError(RltrainError):
    """`trainer.max_time` has run out before the run could finish. The run is saved."""


class CheckpointError(RltrainError):
    """A checkpoint could not be written or read."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or nothing when none is near."""
    by_folded = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """An exception in one line, with the innermost file and line of the user's own code, or else of a package's."""
    text = f"{type(error).__name__}: {redacted(str(error))}"
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    package = str(Path(__file__).parents[1]) + os.sep
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith((package, "<"))
    ]
    installed = [frame for frame in frames if "-packages" in frame.filename and not _CALLERS.search(frame.filename)]
    own = [frame for frame in frames if not _is_installed(frame.filename)] or installed
    if not own:
        return text
    # A bare `assert` has no message.
    return f"{text}{'' if str(error) else own[-1].line} ({own[-1].filename}, line {own[-1].lineno})"


def _is_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or bool(re.search(r"[/\\](site|dist)-packages[/\\]", file))
