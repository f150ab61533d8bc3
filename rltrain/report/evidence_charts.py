"""The charts of an evaluation's page. The policy and the baseline share each chart's axes, and keep their colours."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.report.charts import COLOURS, LEFT, RIGHT, Chart, ticks_over
from rltrain.storage.traces import Evaluated
from rltrain.utils.overrides import as_typed
from rltrain.utils.trees import Array

PLAYER_COLOURS = {"policy": COLOURS[0], "baseline": COLOURS[1]}
MOST_BUCKETS = (RIGHT - LEFT) // 2
MOST_PANELS = 16
_MOST_DOTS, _MOST_LABELS = 1000, 8
_MEDIUM, _LOW = 220, 122
"""The y coordinate of the lower edge of a medium plot, and of a low one."""
_GREY = "#b4b9c2"


def extremes(values: Array, buckets: int) -> Array:
    """The indices of the ends, and of the lowest and the highest value in each bucket, so that no spike is lost."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = math.ceil(len(values) / buckets)
    rows = np.append(values, np.full(-len(values) % size, np.nan)).reshape(-1, size)
    is_given, starts = np.isfinite(rows), np.arange(len(rows)) * size
    lowest, highest = np.where(is_given, rows, np.inf).argmin(1), np.where(is_given, rows, -np.inf).argmax(1)
    return np.unique(np.r_[0, starts + lowest, starts + highest, len(values) - 1])


def by_episode(title: str, y_axis: str, values: Mapping[str, Array], order: Array, bound: float | None = None) -> Chart:
    """A dot for each player and episode, with the episodes in `order`. The two dots of an episode are joined."""
    heights = {player: own[order] for player, own in values.items()}
    shown = np.unique(np.concatenate([extremes(own, _MOST_DOTS // 2) for own in heights.values()]))
    x_ticks, y_ticks = ticks_over([0, len(order) + 1]), ticks_over(*heights.values(), [] if bound is None else bound)
    x_axis = "episodes, from the policy's worst to its best"
    chart = Chart("", title, x_axis, y_axis, x_ticks, y_ticks, bound, bottom=_MEDIUM)
    if len(heights) == 2:
        first, second = heights.values()
        chart.bars(_GREY, shown + 1, first[shown], second[shown], 1)
    for player, own in reversed(heights.items()):
        # The baseline's dot is the larger, so that it shows beneath an equal one.
        size = (7 if len(shown) <= 50 else 4) + 2 * (player == "baseline")
        chart.dots(PLAYER_COLOURS.get(player, COLOURS[2]), shown + 1, own[shown], size)
    chart.legend = [(player, PLAYER_COLOURS[player]) for player in heights if player in PLAYER_COLOURS]
    return chart


def over_time(
    title: str, episodes: Mapping[str, Mapping[str, Array]], buckets: int, is_held: bool, bound: float | None
) -> list[Chart]:
    """One signal in each of some named episodes, on one scale. `is_held` says that a value lasts until the next step."""
    lines = [values for players in episodes.values() for values in players.values()]
    y_ticks, charts = ticks_over(*lines, [] if bound is None else bound, most=3), []
    for name, players in episodes.items():
        x_ticks = ticks_over([0, max(map(len, players.values()))])
        # Two lines on top of each other would pass for one player's alone.
        is_shared = len(players) == 2 and np.array_equal(players["policy"], players["baseline"], equal_nan=True)
        x_axis = f"step of {name}" + " (grey: the same for both)" * is_shared
        charts.append(chart := Chart("", title, x_axis, " ", x_ticks, y_ticks, bound, bottom=_LOW))
        for player, values in [("both", players["policy"])] if is_shared else list(players.items())[::-1]:
            x = extremes(values, buckets)
            y, is_whole = values[x], len(x) == len(values)
            if is_held and is_whole:
                x, y = np.column_stack([x, x + 1]).ravel(), np.repeat(y, 2)
            width = (1.5 if is_whole else 1) + 0.7 * (player == "baseline" and is_whole)
            chart.stroke(PLAYER_COLOURS.get(player, COLOURS[-1]), x, y, width, opacity=1 if is_whole else 0.7)
    return charts


def over_grid(
    results: Sequence[Evaluated],
    y_axis: str,
    span_of: Callable[[dict[str, Any]], tuple[float | None, ...]],
    bound: float | None = None,
) -> list[Chart]:
    """The key with the most values is the x-axis, and each combination of the other keys has a chart, all on one scale.

    `span_of` takes a player's figures, and gives the band's lower edge, the line, and the band's upper edge.
    """
    values = {key: list(dict.fromkeys(result.cell[key] for result in results)) for key in results[0].cell}
    key = max(values, key=lambda key: len(values[key]))
    places, x_ticks, labels = _axis(values[key])
    panels: dict[str, list[tuple[float, Array]]] = {}
    for result in results:
        others = as_typed({name.removeprefix("env.kwargs."): text for name, text in result.cell.items() if name != key})
        spans = np.array([span_of(scores) for scores in result.players().values()], np.float64)
        panels.setdefault(others, []).append((places[result.cell[key]], spans))
    y_ticks = ticks_over(*(spans for cells in panels.values() for _, spans in cells), [] if bound is None else bound)
    charts = []
    for others, cells in list(panels.items())[:MOST_PANELS]:
        cells.sort(key=lambda cell: cell[0])
        x, title = np.array([place for place, _ in cells]), f"{y_axis}, with {others}" if others else y_axis
        chart = Chart("", title[0].upper() + title[1:], key, y_axis, x_ticks, y_ticks, bound, bottom=_MEDIUM)
        chart.x_labels = labels
        for number, player in reversed(list(enumerate(results[0].players()))):
            (low, middle, high), colour = np.array([spans[number] for _, spans in cells]).T, PLAYER_COLOURS[player]
            chart.bars(colour, x, low, high, 5 + 4 * number, opacity=0.25)
            chart.stroke(colour, x, middle, 2)
            chart.dots(colour, x, middle, 7 + 2 * number)
            chart.legend.insert(0, (player, colour))
        charts.append(chart)
    return charts


def _axis(texts: list[str]) -> tuple[dict[str, float], Array, dict[float, str]]:
    """Each value's place, the axis's ends, and its labels. Text, and numbers that would crowd, are spaced evenly."""
    places = np.arange(len(texts), dtype=np.float64)
    if all(map(_is_number, texts)):
        texts = sorted(texts, key=float)
        gaps = np.diff(numbers := np.array(texts, np.float64))
        if len(gaps) and gaps.min() * max(_MOST_LABELS, len(gaps)) >= gaps.sum() > 0:
            places = numbers
    margin, stride = (np.ptp(places) or 1) / 12, math.ceil(len(texts) / _MOST_LABELS)
    labels = {
        place: f"{float(text):.6g}" if _is_number(text) else text for place, text in zip(places, texts, strict=True)
    }
    ends = np.array([places[0] - margin, places[-1] + margin])
    return dict(zip(texts, places.tolist(), strict=True)), ends, dict(list(labels.items())[::stride])


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
