"""Learning curves as coordinates for the page's SVG."""

import math
from dataclasses import dataclass

import numpy as np

from rltrain.base.trees import Array
from rltrain.report.ranking import Ranking, Row
from rltrain.report.statistics import interquartile_mean

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
LEFT, RIGHT, TOP, BOTTOM = 56, 524, 12, 276
_MOST_POINTS = 100


@dataclass
class Series:
    label: str
    colour: str
    line: str
    band: str


@dataclass
class Chart:
    axis: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    threshold: float


def charts(ranking: Ranking) -> list[Chart]:
    return [_chart(ranking, column, axis) for column, axis in enumerate(("env steps", "seconds of training"))]


def _chart(ranking: Ranking, column: int, axis: str) -> Chart:
    rows = ranking.rows[: len(COLOURS)]
    curves = [_summarize(row, column) for row in rows]
    heights = np.concatenate([[ranking.threshold], *(curve[1:].ravel() for curve in curves)])
    xs, ys = _ticks(0, max(curve[0, -1] for curve in curves)), _ticks(heights.min(), heights.max())

    def across(values: Array) -> Array:
        return np.interp(values, xs[[0, -1]], [LEFT, RIGHT]).round(1)

    def up(values: Array) -> Array:
        return np.interp(values, ys[[0, -1]], [BOTTOM, TOP]).round(1)

    def points(x: Array, y: Array) -> list[str]:
        return [f"{a},{b}" for a, b in zip(across(x), up(y), strict=True)]

    series = [
        # The first point twice, so that a run with one evaluation shows as a dot.
        Series(
            row.label,
            colour,
            " ".join(points(x, middle)[:1] + points(x, middle)),
            " ".join(points(x, low) + points(x, high)[::-1]),
        )
        for row, colour, (x, low, middle, high) in zip(rows, COLOURS, curves, strict=False)
    ]
    threshold = up(np.array([ranking.threshold]))[0]
    return Chart(axis, series[::-1], _labelled(across(xs), xs), _labelled(up(ys), ys), threshold)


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
