"""Charts as coordinates for `chart.svg`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.report.aggregate import Aggregate
from rltrain.report.ranking import Ranking, Row
from rltrain.report.statistics import interquartile_mean
from rltrain.utils.trees import Array

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
LEFT, RIGHT, TOP, BOTTOM = 56, 524, 32, 296
_MOST_POINTS = 100


@dataclass
class Series:
    label: str
    colour: str
    line: str
    band: str


@dataclass
class Chart:
    name: str
    """Of its file."""
    title: str
    x_axis: str
    y_axis: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    threshold: float | None = None


class _Frame:
    def __init__(self, xs: Array, ys: Array) -> None:
        """From the ticks of its two axes."""
        self._xs, self._ys = xs, ys
        self.x_ticks, self.y_ticks = _labelled(self.across(xs), xs), _labelled(self.up(ys), ys)

    def across(self, values: Any) -> Array:
        return np.asarray(np.interp(values, self._xs[[0, -1]], [LEFT, RIGHT]).round(1))

    def up(self, values: Any) -> Array:
        return np.asarray(np.interp(values, self._ys[[0, -1]], [BOTTOM, TOP]).round(1))

    def series(self, labels: Sequence[str], curves: Sequence[Array]) -> list[Series]:
        """Each curve is rows of positions, and of the band's low side, the line, and its high side."""
        drawn = []
        for label, colour, (x, low, middle, high) in zip(labels, COLOURS, curves, strict=False):
            # The first point twice, so that a run with one evaluation shows as a dot.
            line, band = self._points(x, middle), self._points(x, low) + self._points(x, high)[::-1]
            drawn.append(Series(label, colour, " ".join(line[:1] + line), " ".join(band)))
        return drawn

    def _points(self, x: Array, y: Array) -> list[str]:
        return [f"{a},{b}" for a, b in zip(self.across(x), self.up(y), strict=True)]


def curve_charts(ranking: Ranking, number: int) -> list[Chart]:
    rows, charts = ranking.rows[: len(COLOURS)], []
    clock = "env steps" if rows[0].runs[0].summary["env_steps"] else "updates"
    for column, (name, axis) in enumerate({"steps": clock, "seconds": "seconds of training"}.items()):
        curves = [_summarize(row, column) for row in rows]
        heights = np.concatenate([[ranking.threshold], *(curve[1:].ravel() for curve in curves)])
        frame = _Frame(_ticks(0, max(curve[0, -1] for curve in curves)), _ticks(heights.min(), heights.max()))
        series, threshold = frame.series([row.label for row in rows], curves), float(frame.up(ranking.threshold))
        charts.append(
            Chart(
                f"curves-{number}-{name}",
                ranking.title,
                axis,
                "return",
                series,
                frame.x_ticks,
                frame.y_ticks,
                threshold,
            )
        )
    return charts


def aggregate_charts(aggregate: Aggregate) -> list[Chart]:
    if not (rows := aggregate.rows[: len(COLOURS)]):
        return []
    labels = [row["label"] for row in rows]
    profiles = [
        np.array([row["profile"][part] for part in ("thresholds", "ci_low", "share", "ci_high")]) for row in rows
    ]
    frame = _Frame(_ticks(profiles[0][0, 0], profiles[0][0, -1]), _ticks(0, 1))
    series = frame.series(labels, profiles)
    charts = [
        _intervals(
            "iqm", "IQM of normalised scores", labels, [(row["ci_low"], row["iqm"], row["ci_high"]) for row in rows]
        ),
        Chart(
            "profiles",
            "Performance profiles",
            "normalised score",
            "share of runs above it",
            series,
            frame.x_ticks,
            frame.y_ticks,
        ),
    ]
    if others := [rows[0]["improvement"][label] for label in labels[1:]]:
        spans = [(other["ci_low"], other["probability"], other["ci_high"]) for other in others]
        charts.append(_intervals("improvement", f"Probability of improvement by {labels[0]}", labels[1:], spans))
    return charts


def _intervals(name: str, title: str, labels: Sequence[str], spans: Sequence[tuple[float, float, float]]) -> Chart:
    """A bar for each interval, with a line across it at the estimate."""
    frame = _Frame(_ticks(min(0, np.min(spans)), max(1, np.max(spans))), np.array([0.0, len(spans)]))
    series = []
    for place, (label, colour, span) in enumerate(zip(labels, COLOURS, spans, strict=False)):
        (low, middle, high), (top, bottom) = frame.across(span), frame.up(len(spans) - place - np.array([0.25, 0.75]))
        band = f"{low},{top} {high},{top} {high},{bottom} {low},{bottom}"
        series.append(Series(label, colour, f"{middle},{top} {middle},{bottom}", band))
    return Chart(name, title, "estimates with 95% stratified bootstrap intervals", "", series, frame.x_ticks, [])


def _summarize(row: Row, column: int) -> Array:
    """Positions, lower quartile, interquartile mean, upper quartile. A run that has ended keeps its last score."""
    x = np.unique(np.concatenate([run.curve[:, column] for run in row.runs]))
    x = x[x >= max(run.curve[0, column] for run in row.runs)]
    if len(x) > _MOST_POINTS:
        x = np.linspace(x[0], x[-1], _MOST_POINTS)
    returns = np.stack([np.interp(x, run.curve[:, column], run.curve[:, 2]) for run in row.runs], axis=1)
    low, high = np.percentile(returns, [25, 75], axis=1)
    return np.stack([x, low, interquartile_mean(returns), high])


def _ticks(low: float, high: float) -> Array:
    """Round numbers that cover the range."""
    if math.isclose(low, high):
        low, high = low - 1, high + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6.001)
    ticks: Array = np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step
    return ticks


def _labelled(places: Array, values: Array) -> list[tuple[float, str]]:
    largest = np.abs(values).max()
    unit, letter = (1e6, "M") if largest >= 1e6 else (1e3, "k") if largest >= 2e3 else (1, "")
    return [(place, f"{value / unit:g}{letter}" if value else "0") for place, value in zip(places, values, strict=True)]
