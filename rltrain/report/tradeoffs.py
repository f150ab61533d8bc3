"""Limits in a report: each setting's verdicts over its runs, and the return that a swept limit leaves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rltrain.report import charts
from rltrain.report.grouping import Group, label_of
from rltrain.report.limits import are_met, excess
from rltrain.report.statistics import pooled_iqm

_UNMET_COLOUR = "#000000"


def verdicts_of(group: Group) -> dict[str, dict[str, Any]]:
    """For each limit: the mean of the runs' values, the highest of their bounds, and whether all of them met it."""
    joined = {}
    for key, first in group.runs[0].summary.get("limits", {}).items():
        verdicts = [run.summary["limits"][key] for run in group.runs]
        values, highs, met = ([verdict[name] for verdict in verdicts] for name in ("value", "ci_high", "met"))
        joined[key] = {
            "bound": first["bound"],
            "per": first["per"],
            "value": None if None in values else float(np.mean(values)),
            "ci_high": None if None in highs else max(highs),
            "met": all(met),
            "runs_met": sum(met),
        }
    return joined


def shortfall(groups: Iterable[Group]) -> float:
    """How far their runs are from meeting their limits, on average. It is 0 only if all of them do."""
    return float(np.mean([excess(run.summary.get("limits")) for group in groups for run in group.runs]))


def tradeoff_charts(groups: Sequence[Group], title: str, number: int) -> Iterator[charts.Chart]:
    """One for each limit that takes several values, with a line for each choice of the other settings."""
    settings = dict.fromkeys(key for group in groups for key in group.runs[0].settings if key.startswith("limits."))
    for position, setting in enumerate(settings, 1):
        lines: dict[str, list[Group]] = defaultdict(list)
        for group in groups:
            lines[label_of({key: value for key, value in group.params.items() if key != setting})].append(group)
        limited = {label: [g for g in line if setting in g.runs[0].settings] for label, line in lines.items()}
        if len({group.runs[0].settings[setting] for line in limited.values() for group in line}) > 1:
            drawn = dict([(label, line) for label, line in limited.items() if line][: len(charts.COLOURS)])
            free = [group for label in drawn for group in lines[label] if group not in limited[label]]
            unlimited = float(pooled_iqm([free[0].scores])) if len(free) == len(drawn) == 1 else None
            yield _chart(f"limit-{number}-{position}", title, setting, drawn, unlimited)


def _chart(name: str, title: str, setting: str, lines: dict[str, list[Group]], unlimited: float | None) -> charts.Chart:
    runs = [run for line in lines.values() for group in line for run in group.runs]
    bounds, scores = np.array([(run.settings[setting], run.summary["eval_return"]) for run in runs]).T
    heights = scores if unlimited is None else np.append(scores, unlimited)
    ticks = charts.ticks_over(bounds), charts.ticks_over(heights)
    axis = setting + ("" if unlimited is None else " (the dashes mark the return with no limit)")
    chart = charts.Chart(name, f"Return against the limit: {title}", axis, "return", *ticks, unlimited)
    for label, line in lines.items():
        line = sorted(line, key=lambda group: group.runs[0].settings[setting])
        x = np.array([group.runs[0].settings[setting] for group in line])
        low, high = np.array([np.percentile(group.scores, [25, 75]) for group in line]).T
        middle = np.array([pooled_iqm([group.scores]) for group in line])
        chart.curve(label or "final return", x, low, middle, high)
        chart.dots(chart.legend[-1][1], x, middle, 7)
    if (is_unmet := np.array([not are_met(run.summary.get("limits")) for run in runs])).any():
        chart.dots(_UNMET_COLOUR, bounds[is_unmet], scores[is_unmet], 9)
        chart.legend.append(("a run that did not meet its limits", _UNMET_COLOUR))
    return chart
