"""Charts as coordinates for `chart.svg`, and the templates that show them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import numpy as np

from rltrain.report.runs import Run
from rltrain.report.statistics import pooled_iqm
from rltrain.utils.trees import Array

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
LEFT, RIGHT, TOP, BOTTOM = 56, 524, 32, 296
_MOST_POINTS, _LARGEST = 100, 1e300
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rltrain", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


@dataclass
class Chart:
    file_name: str
    title: str
    x_axis: str
    y_axis: str
    x_ticks: Array
    y_ticks: Array
    threshold: float | None = None
    series: list[dict[str, str]] = field(default_factory=list)
    strokes: list[dict[str, Any]] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)
    """Labels, with their colours."""
    x_labels: dict[float, str] = field(default_factory=dict)
    """Labels by their x value, which replace those of `x_ticks`."""
    bottom: int = BOTTOM

    @property
    def left(self) -> int:
        """Long labels take room from the plot."""
        return max(LEFT, 24 + 7 * max(len(tick_label(tick, self.y_ticks)) for tick in self.y_ticks))

    def labels_of_x(self) -> dict[float, str]:
        return self.x_labels or {tick: tick_label(tick, self.x_ticks) for tick in self.x_ticks}

    def x(self, values: Any) -> Array:
        return np.asarray(np.interp(values, self.x_ticks[[0, -1]], [self.left, RIGHT]).round(1))

    def y(self, values: Any) -> Array:
        return np.asarray(np.interp(values, self.y_ticks[[0, -1]], [self.bottom, TOP]).round(1))

    def curve(self, label: str, x: Array, low: Array, middle: Array, high: Array) -> None:
        """The first point comes twice, so that a curve of one point shows as a dot."""
        self.draw(label, (np.r_[x[0], x], np.r_[middle[0], middle]), (np.r_[x, x[::-1]], np.r_[low, high[::-1]]))

    def draw(self, label: str, line: tuple[Any, Any], band: tuple[Any, Any]) -> None:
        """Adds a line and the outline of its band, each as x and y values."""
        line_points, band_points = (" ".join(map("{},{}".format, self.x(x), self.y(y))) for x, y in (line, band))
        colour = COLOURS[len(self.series)]
        self.series.append({"label": label, "colour": colour, "line": line_points, "band": band_points})
        self.legend.append((label, colour))

    def stroke(self, colour: str, x: Array, y: Array, width: float, opacity: float = 1) -> None:
        """Adds a line that breaks wherever `y` is not finite. A point between two breaks shows as a dot."""
        parts, follows = [], False
        for across, up, is_given in zip(self.x(x).tolist(), self.y(y).tolist(), np.isfinite(y).tolist(), strict=True):
            if is_given:
                parts.append(f"L{across:g},{up:g}" if follows else f"M{across:g},{up:g}h0")
            follows = is_given
        self.strokes.append({"colour": colour, "path": "".join(parts), "width": width, "opacity": opacity})

    def bars(self, colour: str, x: Array, low: Array, high: Array, width: float, opacity: float = 1) -> None:
        self.stroke(
            colour, np.repeat(x, 3), np.column_stack([low, high, np.full(len(x), np.nan)]).ravel(), width, opacity
        )

    def dots(self, colour: str, x: Array, y: Array, size: float) -> None:
        self.stroke(colour, np.repeat(x, 2), np.column_stack([y, np.full(len(y), np.nan)]).ravel(), size)


def render(template: str, **values: Any) -> str:
    """Every value is escaped, so a user's names stay text."""
    return _TEMPLATES.get_template(template).render(**values, charts=sys.modules[__name__])


def curves(
    file_name: str, title: str, axes: tuple[str, str], by_label: Sequence[tuple[str, Array]], threshold: float | None
) -> Chart:
    """Each curve has four rows: x, the band's lower edge, the line, and the band's upper edge."""
    points = np.concatenate([curve for _, curve in by_label], axis=1)
    heights = np.append(points[1:], [0, 1] if threshold is None else threshold)
    x_ticks, y_ticks = _ticks(min(0, points[0].min()), points[0].max()), _ticks(heights.min(), heights.max())
    chart = Chart(file_name, title, *axes, x_ticks, y_ticks, threshold)
    for label, curve in by_label:
        chart.curve(label, *curve)
    return chart


def intervals(file_name: str, title: str, by_label: dict[str, dict[str, Any]], estimate: str) -> Chart:
    """A bar from each `ci_low` to its `ci_high`, with a line across it at the `estimate`."""
    spans = np.array([(row["ci_low"], row[estimate], row["ci_high"]) for row in by_label.values()])
    x_ticks = _ticks(min(0, spans.min()), max(1, spans.max()))
    axis = "estimates with 95% stratified bootstrap intervals"
    chart = Chart(file_name, title, axis, "", x_ticks, np.array([-len(spans), 0]))
    for place, (label, (low, middle, high)) in enumerate(zip(by_label, spans, strict=True)):
        top, bottom = -place - 0.25, -place - 0.75
        chart.draw(label, ([middle, middle], [top, bottom]), ([low, high, high, low], [top, top, bottom, bottom]))
    return chart


def learning_curve(runs: Sequence[Run], column: int) -> Array:
    """The interquartile mean over runs, between their quartiles. A run that has ended keeps its last score."""
    x = np.unique(np.concatenate([run.curve[:, column] for run in runs]))
    x = x[x >= max(run.curve[0, column] for run in runs)]
    if len(x) > _MOST_POINTS:
        x = np.linspace(x[0], x[-1], _MOST_POINTS)
    returns = np.stack([np.interp(x, run.curve[:, column], run.curve[:, 2]) for run in runs], axis=1)
    low, high = np.percentile(returns, [25, 75], axis=1)
    return np.stack([x, low, pooled_iqm([returns]), high])


def tick_label(value: float, ticks: Array) -> str:
    largest = np.abs(ticks).max()
    unit, letter = (1e6, "M") if 1e6 <= largest < 1e10 else (1e3, "k") if 2e3 <= largest < 1e6 else (1, "")
    # Ticks that are close together, far from 0, need more digits.
    digits = max(6, 2 + math.ceil(math.log10(largest / (ticks[1] - ticks[0]))))
    return f"{value / unit:.{digits}g}{letter}" if value else "0"


def ticks_over(*arrays: Any, most: int = 6) -> Array:
    """Round numbers that cover all the finite values. They are whole if the values are."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)
    values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
    ticks = _ticks(values.min(), values.max(), most) if values.size else np.arange(2.0)
    is_too_fine = ticks[1] - ticks[0] < 1 and (values == values.round()).all()
    return np.arange(math.floor(ticks[0]), math.ceil(ticks[-1]) + 1.0) if is_too_fine else ticks


def _ticks(low: float, high: float, most: int = 6) -> Array:
    """Evenly spaced round numbers that cover the range in about `most` steps or fewer."""
    if math.isclose(low, high, abs_tol=1 / _LARGEST):
        margin = max(1, abs(low) / 1000) if abs(low) >= 1 or low == 0 else max(abs(low), 1 / _LARGEST)
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most + 0.001)
    return np.asarray(np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step)
