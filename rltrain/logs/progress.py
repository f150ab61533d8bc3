"""Progress in the terminal: a bar, or plain lines where output goes to a file."""

import datetime
import logging
import math
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from rltrain.system.terminal import terminal
from rltrain.utils.numbers import significant

if TYPE_CHECKING:
    import rich.progress

log = logging.getLogger(__name__)

_LINE_SECONDS = 10


class ProgressDisplay:
    def __init__(self) -> None:
        self._unit, self._start_step, self._started = "", 0, time.monotonic()
        self._last_line, self._has_moved = self._started, False
        self._bar: rich.progress.Progress | None = None
        if sys.stdout.isatty() and terminal.is_foreground:
            from rich.progress import BarColumn, Progress, TextColumn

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
        self,
        step: int,
        total: float | None,
        unit: str,
        scores: Mapping[str, float | None],
        is_evaluation: bool = False,
        most_seconds: float = math.inf,
        outlook: str | None = None,
    ) -> None:
        """A new `unit` begins a new count. `total` is `None` while the end is open, and `most_seconds` is the time left."""
        now = time.monotonic()
        if unit != self._unit:
            self._unit, self._start_step, self._has_moved = unit, step, False
        speed = (step - self._start_step) / max(now - self._started, 1e-9)
        if step > self._start_step and not self._has_moved:
            # The first round may have waited for workers to start.
            self._start_step, self._started, self._has_moved, speed = step, now, True, 0
        parts = [f"{step:,}" if total is None else f"{step:,}/{total:,.0f}"]
        parts += [f"{name} {significant(score)}" for name, score in scores.items() if score is not None]
        parts += filter(None, [f"{speed:,.0f} {unit}/s" if speed else None, outlook])
        if (seconds := min(most_seconds, (total - step) / speed if total and speed else math.inf)) < math.inf:
            parts.append(f"{datetime.timedelta(seconds=round(max(0, seconds)))} left")
        if self._bar:
            self._bar.update(self._task, total=total, completed=step, description="  ".join(parts), refresh=True)
        elif now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            log.info("%s", "  ".join(parts))
        elif is_evaluation:
            log.debug("%s", "  ".join(parts))
