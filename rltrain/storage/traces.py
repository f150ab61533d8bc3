"""The steps of evaluated episodes. They wait in a scratch folder, since all of them together may not fit in memory."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rltrain.utils.csv_files import write_csv
from rltrain.utils.trees import Array

OWN_COLUMNS = ("player", "episode", "seed", "step", "reward", "terminated", "truncated", "own_move")
OWN_PREFIXES = ("info/", "env.", "trainer.", "limits.")
"""An observation or an action may not take one of these names, or begin with one of these prefixes."""


class Steps(NamedTuple):
    """One episode. Each dict has a vector for each column, with NaN where a step gave no value."""

    observations: dict[str, Array]
    actions: dict[str, Array]
    outcomes: dict[str, Array]
    info: dict[str, Array]


class Trace:
    """One player's episodes, in the order of its `returns`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, env: int, number: int, steps: Steps) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"{env:09}-{number:09}").write_bytes(pickle.dumps(steps))

    def __iter__(self) -> Iterator[Steps]:
        return (pickle.loads(file.read_bytes()) for file in sorted(self._folder.iterdir()))

    def __getitem__(self, episode: int) -> Steps:
        steps: Steps = pickle.loads(sorted(self._folder.iterdir())[episode].read_bytes())
        return steps


class Evaluated(NamedTuple):
    """The result of one evaluation, which may be a cell of a grid."""

    cell: dict[str, str]
    """The value of each key that the grid varies, as typed."""
    scores: dict[str, Any]
    traces: dict[str, Trace]
    """By player, if steps were recorded."""

    def players(self) -> dict[str, dict[str, Any]]:
        """The figures of the policy, and of the baseline if there is one."""
        return {"policy": self.scores} | ({"baseline": self.scores["baseline"]} if "baseline" in self.scores else {})


def write_steps(file: IO[bytes], results: Sequence[Evaluated]) -> None:
    """Writes CSV with a row for each step."""

    def episodes() -> Iterator[tuple[int, dict[str, Any]]]:
        for result in results:
            cell = {key: _number_or_text(value) for key, value in result.cell.items()}
            for player, scores in result.players().items():
                for episode, (seed, steps) in enumerate(zip(scores["seeds"], result.traces[player], strict=True)):
                    length, labels = len(steps.outcomes["reward"]), {"player": player, "episode": episode, "seed": seed}
                    columns: dict[str, Any] = {name: [label] * length for name, label in (cell | labels).items()}
                    columns |= {"step": np.arange(length)} | steps.observations | steps.actions | steps.outcomes
                    yield length, columns | {f"info/{key}": values for key, values in steps.info.items()}

    # Any episode may bring a new key in `info`.
    header = list(dict.fromkeys(name for _, columns in episodes() for name in columns))
    write_csv(file, header, ([own.get(name, [None] * length) for name in header] for length, own in episodes()))


def _number_or_text(text: str) -> int | float | str:
    """As text, a negative number would be quoted like a formula."""
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return text
