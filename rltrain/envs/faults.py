"""Turns what an env raised into a `Fault` that shows the env's own traceback."""

import traceback
from collections.abc import Iterable
from pathlib import Path

from rltrain.envs.engine import BadOutputError, EngineStatus, Fault
from rltrain.system.watchdog import EnvHung

# `sys.exit()` inside an env is a failure of that env, and must not pass for a finished run.
ENV_FAILURES = (Exception, SystemExit, EnvHung)

_PACKAGE = str(Path(__file__).parents[1])


def fault_from(row: int, error: BaseException) -> Fault:
    if isinstance(error, BadOutputError):
        return Fault(row, EngineStatus.BAD_OUTPUT, str(error))
    stack = format_stack(traceback.extract_tb(error.__traceback__))
    if isinstance(error, EnvHung):
        return hang_fault(row, stack)
    return Fault(row, EngineStatus.RAISED, f"it raised:\n{stack}{''.join(traceback.format_exception_only(error))}")


def hang_fault(row: int, stack: str) -> Fault:
    return Fault(row, EngineStatus.HUNG, f"it hung for longer than sampler.env_timeout_seconds.\n{stack}")


def format_stack(frames: Iterable[traceback.FrameSummary]) -> str:
    own = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(own))
