"""A table with a row for each step and all episodes end to end, read as transitions. Any file format can supply one."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rltrain.datasets import inferred_spaces, recorders
from rltrain.datasets.columns import Column, chunk_rows, read_flat
from rltrain.datasets.pieces import KEY, Piece, fault_at
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

REVISION = 2
"""Of the rules that turn rows into transitions. A run keeps its own, since its priorities refer to those transitions."""

COLUMNS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
_END_FLAGS = ("dones", "done", "is_last", "episode_ends", "truncated", "truncations", "terminated", "terminations")
_START_FLAGS = ("episode_starts", "episode_start", "is_first")
_EPISODE_IDS = ("episode_ids", "episode_id", "episode_index", "episode", "episodes")
_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Purpose:
    needs_outcomes: bool = True
    """Whether the agent uses rewards and next observations. Behaviour cloning does not."""
    revision: int = REVISION


class TableDataSet:
    declared: EnvSpec | None = None
    has_masks = is_shuffled = False

    def __init__(self, columns: dict[str, Column], purpose: Purpose) -> None:
        """`columns` has observations, actions and terminals at least. Those that it cannot use are named in a warning."""
        self._columns = {name: columns[name] for name in COLUMNS if name in columns}
        _check_shapes(self._columns)
        self._observations, self._next = columns["observations"], columns.get("next_observations")
        self._rows, absent = chunk_rows(self._observations), np.zeros(self._observations.shape[0], np.uint8)
        self._rewards, terminals, timeouts = (
            read_flat(columns[name]) if name in columns else absent for name in ("rewards", "terminals", "timeouts")
        )
        self._terminated, self._ends = terminals == 1, (terminals == 1) | (timeouts == 1)
        self._has_successor = np.full(len(absent), self._next is not None)
        """Whether the row's next observation is known even if the episode ends there."""
        self._is_kept = np.ones(len(absent), np.bool_)
        is_current = purpose.revision == REVISION
        if is_current:
            self._use_other_columns({name: column for name, column in columns.items() if name not in COLUMNS})
        self._ends[-1] = True
        self._starts = np.concatenate([[0], np.flatnonzero(self._ends) + 1])
        self.lengths = np.diff(self._starts)
        for name, flags in (("terminals", terminals), ("timeouts", timeouts)):
            for row in np.flatnonzero((flags != 0) & (flags != 1))[:1]:
                raise fault_at(*map(int, self._places(row)), f"{name} is {flags[row]}, and must be 0 or 1")
        self._settle_double_flags(timeouts == 1, is_current)
        if is_current:
            self._check_next_observations()
            self._check_episode_boundaries(is_marked="is_first" in columns)
        if purpose.needs_outcomes or not is_current:
            self._leave_out_unknown_outcomes(refuses_losses=is_current)

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        return EnvSpec(
            inferred_spaces.observation_space(*filter(None, (self._observations, self._next))),
            inferred_spaces.action_space(self._columns["actions"], action_bounds),
        )

    def pieces(self) -> Iterator[Piece]:
        precedes_gap = ~np.r_[self._is_kept[1:], True]
        has_warned = self.is_shuffled
        for (rows, states, following, given), actions in zip(
            self._observation_chunks(), self._columns["actions"].chunks(self._rows), strict=True
        ):
            ends = self._ends[rows]
            jumps = np.zeros_like(ends) if given is None else ~ends & recorders.differ(given, following)
            if jumps.any() and not has_warned:
                has_warned = True
                log.warning(
                    "%s: after episode %d, step %d, the next row does not begin at next_observations, though no flag is "
                    "set. Each such place counts as a time limit.", KEY, *self._places(rows[jumps][0]),
                )  # fmt: skip
            successors = following.astype(np.result_type(following, following if given is None else given))
            if given is not None:
                successors[ends | jumps] = given[ends | jumps]
            # The value after a termination is 0 whatever the observation, and behaviour cloning reads none.
            is_unknown = ends & ~self._has_successor[rows]
            successors[is_unknown] = states[is_unknown]
            if (kept := self._is_kept[rows]).any():
                episodes, steps = self._places(rows := rows[kept])
                yield Piece(
                    rows=rows,
                    episodes=episodes,
                    steps=steps,
                    observations=states[kept],
                    next_observations=successors[kept],
                    actions=actions[kept],
                    rewards=self._rewards[rows],
                    terminated=self._terminated[rows],
                    truncated=((ends | jumps)[kept] | precedes_gap[rows]) & ~self._terminated[rows],
                )

    def _observation_chunks(self) -> Iterator[tuple[Array, Array, Array, Array | None]]:
        """Row numbers, their observations, those of the following rows, and any logged next observations."""
        chunks = itertools.chain(self._observations.chunks(self._rows), [None])
        nexts = self._next.chunks(self._rows) if self._next else itertools.repeat(None)
        for start, (chunk, later), given in zip(itertools.count(0, self._rows), itertools.pairwise(chunks), nexts):
            assert chunk is not None
            following = np.concatenate([chunk[1:], chunk[-1:] if later is None else later[:1]])
            yield start + np.arange(len(chunk)), chunk, following, None if given is None else given.reshape(chunk.shape)

    def _places(self, rows: Array) -> tuple[Array, Array]:
        episodes = self._starts.searchsorted(rows, "right") - 1
        return episodes, rows - self._starts[episodes]

    def _use_other_columns(self, others: dict[str, Column]) -> None:
        """A column that marks every flagged end, and more, gives the ends that the flags lack."""
        unused, flagged = [], self._ends[:-1].copy()
        for name, column in others.items():
            ends = _ends_in(name, column, len(self._ends))
            if ends is None or not ends[flagged].all():
                unused.append(name)
            elif added := np.count_nonzero(ends & ~self._ends[:-1]):
                self._ends[:-1] |= ends
                log.log(
                    logging.INFO if self._terminated.any() else logging.WARNING,
                    "%s: %s marks %s episode ends that terminals and timeouts lack. They count as time-outs, so flag "
                    "any that are true ends in terminals.", KEY, name, f"{added:,}",
                )  # fmt: skip
        if unused:
            hint = " Action masks come through Minari alone." if any("mask" in name for name in unused) else ""
            log.warning("%s: these arrays are not used: %s.%s", KEY, ", ".join(unused), hint)

    def _settle_double_flags(self, timeouts: Array, heeds_rewards: bool) -> None:
        """Many logs store `terminated or truncated` as terminals. But a task may also end, and pay, at its time limit."""
        if timeouts.sum() < 2 or not self._terminated[timeouts].all():
            return
        if heeds_rewards and recorders.pays_at_the_end(self._rewards, timeouts, self._ends):
            log.info("Episodes that are flagged as both terminal and timed out pay at their end, so they are terminal.")
        else:
            log.warning("%s: every time-out is flagged as terminal too. They are taken for time-outs.", KEY)
            self._terminated &= ~timeouts

    def _check_next_observations(self) -> None:
        """Finds out whether the rows are shuffled, and refuses next observations that only repeat the observations."""
        if not self._next:
            return
        moves = jumps = outcomes = within = 0
        for rows, states, following, given in self._observation_chunks():
            assert given is not None
            goes_on = ~self._ends[rows]
            within += goes_on.sum()
            moves += recorders.differ(states, following)[goes_on].sum()
            jumps += recorders.differ(given, following)[goes_on].sum()
            outcomes += recorders.differ(given, states)[goes_on].sum()
            if moves >= _SAMPLED_ROWS:
                break
        cause = "A recorder must copy an observation before the env's next step, which may overwrite it."
        if moves and not outcomes:
            raise SettingError(
                KEY, f"next_observations equals observations at every step, though the state moves. {cause}"
            )
        if within and not outcomes:
            log.warning("%s: the observation never changes within an episode. If it should: %s", KEY, cause)
        self.is_shuffled = 2 * jumps > max(moves, 10)

    def _check_episode_boundaries(self, is_marked: bool) -> None:
        """`is_marked` says that the table has Dreamer's `is_first`."""
        if recorders.has_autoreset_rows(self._observations, self._next, self._rewards, self._ends):
            self._is_kept[1:] = ~self._ends[:-1]
            if not self._next:
                self._has_successor[:-1] = True
            log.warning(
                "%s: the row after each episode's end is a vector env's autoreset, and no step. %s such rows are left out.",
                KEY, f"{np.count_nonzero(~self._is_kept):,}",
            )  # fmt: skip
        elif self._next:
            timeouts = self._ends & ~self._terminated
            if recorders.has_resets_as_final_observations(self._observations, self._next, timeouts):
                self._has_successor[:-1] = ~timeouts[:-1]
                log.warning(
                    "%s: at each time-out, next_observations holds the next episode's first observation, and is not used "
                    "there. Log info['final_obs'] in its place.", KEY,
                )  # fmt: skip
        elif recorders.has_filler_first_actions(actions := self._columns["actions"], self._rewards, self._ends):
            problem = (
                "every episode begins with an action and a reward of 0, as when a row holds the action that led to its "
                "observation (Dreamer's layout, with is_first). Each row needs the action taken at its observation: shift "
                "actions, rewards and terminals up by one row, and drop each episode's last row."
            )
            # A rule with discrete actions may well begin every episode with action 0.
            if is_marked and actions.dtype.kind == "f":
                raise SettingError(KEY, problem)
            if is_marked or self._rewards[~self._ends].any():
                log.warning("%s: %s", KEY, problem)

    def _leave_out_unknown_outcomes(self, refuses_losses: bool) -> None:
        """A TD target at a time-out needs the next observation."""
        lost = self._ends & ~self._terminated & ~self._has_successor & self._is_kept
        count = np.count_nonzero(lost)
        if refuses_losses and count > 1 and recorders.pays_at_the_end(self._rewards, lost, self._ends):
            raise SettingError(
                KEY,
                "episodes pay their rewards in their last step, which cannot be used: it is a time-out with no next "
                "observation. If the task ends there, flag it in terminals. If it would go on, add next_observations.",
            )
        self._is_kept &= ~lost
        if count > 1:
            log.info(
                "The last steps of %s timed-out episodes have no next observation, and are left out.", f"{count:,}"
            )


def _check_shapes(columns: dict[str, Column]) -> None:
    for name, column in columns.items():
        if column.dtype.kind not in "biuf" or not column.shape or 0 in column.shape:
            raise SettingError(
                KEY, f"{name} must be numbers with a row for each step, and is {column.dtype} of shape {column.shape}."
            )
    rows, *row_shape = columns["observations"].shape
    for name, column in columns.items():
        size = {"actions": None, "observations": None, "next_observations": math.prod(row_shape)}.get(name, 1)
        if column.shape[0] != rows or size not in (None, math.prod(column.shape[1:])):
            raise SettingError(
                KEY,
                f"{name} has shape {column.shape}, and observations has {(rows, *row_shape)}. Each array needs a "
                "row for each step, with all episodes end to end.",
            )


def _ends_in(name: str, column: Column, rows: int) -> Array | None:
    """For each row but the last, whether this column says that an episode ends there. `None` if it does not say."""
    is_flat = column.shape[:1] == (rows,) and math.prod(column.shape) == rows and column.dtype.kind in "biuf"
    if not is_flat or name not in (*_END_FLAGS, *_START_FLAGS, *_EPISODE_IDS):
        return None
    values = read_flat(column)
    if name in _EPISODE_IDS:
        return np.asarray(values[1:] != values[:-1])
    if not np.isin(values, (0, 1)).all():
        return None
    return np.asarray((values[1:] if name in _START_FLAGS else values[:-1]) == 1)
