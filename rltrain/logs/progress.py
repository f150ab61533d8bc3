"""Progress in the terminal: a bar, or plain lines where output goes to a file."""

import datetime
import logging
import sys
import time
from collections.abc import Mapping
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from rltrain.system.terminal import terminal
from rltrain.utils.numbers import significant

log = logging.getLogger(__name__)

_LINE_SECONDS = 10


class ProgressDisplay:
    def __init__(self) -> None:
        self._unit, self._start_step, self._started = "", 0, time.monotonic()
        self._last_line, self._has_moved = self._started, False
        self._bar: Progress | None = None
        if sys.stdout.isatty() and terminal.is_foreground:
            columns = (BarColumn(bar_width=12), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, auto_refresh=False, transient=True)
            self._task = self._bar.add_task("")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(
        self, step: int, total: float, unit: str, scores: Mapping[str, float | None], is_evaluation: bool = False
    ) -> None:
        """A new `unit` begins a new count."""
        now = time.monotonic()
        if unit != self._unit:
            self._unit, self._start_step, self._has_moved = unit, step, False
        speed = (step - self._start_step) / max(now - self._started, 1e-9)
        if step > self._start_step and not self._has_moved:
            # The first round may have waited for workers to start.
            self._start_step, self._started, self._has_moved, speed = step, now, True, 0
        parts = [f"{step:,}/{total:,.0f}"]
        parts += [f"{name} {significant(score)}" for name, score in scores.items() if score is not None]
        if speed:
            left = datetime.timedelta(seconds=round(max(0, total - step) / speed))
            parts += [f"{speed:,.0f} {unit}/s", f"{left} left"]
        if self._bar:
            self._bar.update(self._task, total=total, completed=step, description="  ".join(parts), refresh=True)
        elif now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            log.info("%s", "  ".join(parts))
        elif is_evaluation:
            log.debug("%s", "  ".join(parts))
