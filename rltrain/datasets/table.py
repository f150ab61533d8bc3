"""A table with a row for each step and all episodes end to end, read as transitions. Any file format can supply one."""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rltrain.datasets import detection, spaces
from rltrain.datasets.dataset import KEY, Column, DataSet, Transitions, fault_at
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

COLUMNS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations", "action_masks")
_END_FLAGS = ("dones", "done", "is_last", "episode_ends", "truncated", "truncations", "terminated", "terminations")
_START_FLAGS = ("episode_starts", "episode_start", "is_first")
_EPISODE_IDS = ("episode_ids", "episode_id", "episode_index", "episode", "episodes")


class ReadRules(NamedTuple):
    """How rows become transitions. A checkpoint holds its run's rules, since its priorities refer to those transitions."""

    needs_outcomes: bool = True
    """Whether the agent uses rewards and next observations. Behaviour cloning does not."""
    inspects: bool = True
    """Whether to read masks and further columns, and to repair or refuse rows that a recorder misplaced."""


class TableDataSet(DataSet):
    def __init__(self, columns: dict[str, Column], rules: ReadRules) -> None:
        """`columns` has observations, actions and terminals at least. Those that it cannot use are named in a warning."""
        self._masks = columns.get("action_masks") if rules.inspects else None
        self._observations, self._actions = columns["observations"], columns["actions"]
        self._next, self.has_masks = columns.get("next_observations"), self._masks is not None
        _check_shapes({name: columns[name] for name in COLUMNS if name in columns})
        absent = np.zeros(self._observations.shape[0], np.uint8)
        self._rewards, terminals, timeouts = (
            columns[name].flat() if name in columns else absent for name in ("rewards", "terminals", "timeouts")
        )
        self._terminated, self._ends = terminals == 1, (terminals == 1) | (timeouts == 1)
        self._has_successor = np.full(len(absent), self._next is not None)
        """Whether the row's next observation is known even if the episode ends there."""
        self._is_kept = np.ones(len(absent), np.bool_)
        if rules.inspects:
            self._use_other_columns({name: column for name, column in columns.items() if name not in COLUMNS})
        self._ends[-1] = True
        self.lengths = np.diff(np.flatnonzero(self._ends), prepend=-1)
        for name, flags in (("terminals", terminals), ("timeouts", timeouts)):
            for row in np.flatnonzero((flags != 0) & (flags != 1))[:1]:
                episode, step = self.locate(row)
                raise fault_at(int(episode), int(step), f"{name} is {flags[row]}, and must be 0 or 1")
        self._resolve_double_flags(timeouts == 1, rules.inspects)
        if rules.inspects:
            self._check_row_order(rules.needs_outcomes)
            self._check_episode_boundaries(has_is_first="is_first" in columns)
        if rules.needs_outcomes:
            self._leave_out_unknown_outcomes(rules.inspects)

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        observations = spaces.observation_space(*filter(None, (self._observations, self._next)))
        return EnvSpec(observations, spaces.action_space(self._actions, action_bounds))

    def chunks(self) -> Iterator[Transitions]:
        size, precedes_gap = self._observations.chunk_rows, ~np.r_[self._is_kept[1:], True]
        has_warned = self.is_shuffled
        absent = itertools.repeat(None)
        for start, both, given, actions, masks in zip(
            itertools.count(0, size),
            self._observations.overlapping_chunks(size),
            self._next.chunks(size) if self._next else absent,
            self._actions.chunks(size),
            self._masks.overlapping_chunks(size) if self._masks else absent,
        ):
            rows, states, following = start + np.arange(len(actions)), both[:-1], both[1:]
            ends = self._ends[rows]
            jumps = np.zeros_like(ends) if given is None else ~ends & detection.differ(given, following)
            if jumps.any() and not has_warned:
                has_warned = True
                log.warning(
                    "%s: after episode %d, step %d, the next row does not begin at next_observations, though no flag is "
                    "set. Each such place counts as a time limit.", KEY, *self.locate(rows[jumps][0]),
                )  # fmt: skip
            successors = following.astype(np.result_type(following, following if given is None else given))
            if given is not None:
                successors[ends | jumps] = given.reshape(states.shape)[ends | jumps]
            # The value after a termination is 0 whatever the observation, and behaviour cloning reads none.
            is_unknown = ends & ~self._has_successor[rows]
            successors[is_unknown] = states[is_unknown]
            if (kept := self._is_kept[rows]).any():
                terminated, stops = self._terminated[rows], ends | jumps | precedes_gap[rows]
                yield Transitions(
                    source=self,
                    rows=rows[kept],
                    observations=states[kept],
                    next_observations=successors[kept],
                    actions=actions[kept],
                    rewards=self._rewards[rows][kept],
                    terminated=terminated[kept],
                    truncated=(stops & ~terminated)[kept],
                    masks=None if masks is None else masks[np.r_[kept, not stops[kept][-1]]],
                )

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
            hint = " Action masks must be named action_masks." if any("mask" in name for name in unused) else ""
            log.warning("%s: these arrays are not used: %s.%s", KEY, ", ".join(unused), hint)

    def _resolve_double_flags(self, timeouts: Array, looks_for_payouts: bool) -> None:
        """Many logs store `terminated or truncated` as terminals. But a task may also end, and pay, at its time limit."""
        if timeouts.sum() < 2 or not self._terminated[timeouts].all():
            return
        if looks_for_payouts and detection.pays_at_the_end(self._rewards, timeouts, self._ends):
            log.info("Episodes that are flagged as both terminal and timed out pay at their end, so they are terminal.")
        else:
            log.warning("%s: every time-out is flagged as terminal too. They are taken for time-outs.", KEY)
            self._terminated &= ~timeouts

    def _check_row_order(self, needs_outcomes: bool) -> None:
        """Finds out from the first chunk whether the rows are shuffled, and refuses next observations that are false."""
        if not self._next:
            if needs_outcomes and (count := detection.interleaved_envs(self._observations, self._ends)):
                raise SettingError(
                    KEY,
                    f"rows that are {count} apart are far more alike than neighbours, as when the steps of {count} envs "
                    "are interleaved. Put each env's steps together, or if the order is right, add next_observations.",
                )
            return
        both = next(self._observations.overlapping_chunks(size := self._observations.chunk_rows))
        states, following, given = both[:-1], both[1:], next(self._next.chunks(size))
        goes_on = ~self._ends[: len(states)]
        moves, jumps, logged_moves = (
            detection.differ(*pair)[goes_on].sum()
            for pair in ((states, following), (given, following), (given, states))
        )
        cause = "A recorder must copy an observation before the env's next step, which may overwrite it."
        if moves and not logged_moves:
            raise SettingError(KEY, f"next_observations equals observations, though the state moves. {cause}")
        if goes_on.any() and not logged_moves:
            log.warning("%s: the observation never changes within an episode. If it should: %s", KEY, cause)
        self.is_shuffled = 2 * jumps > max(moves, 10)

    def _check_episode_boundaries(self, has_is_first: bool) -> None:
        if detection.has_autoreset_rows(self._observations, self._next, self._rewards, self._ends):
            self._is_kept[1:] = ~self._ends[:-1]
            self._has_successor[:-1] = True
            log.warning(
                "%s: the row after each episode's end is a vector env's autoreset, and no step. %s such rows are left out.",
                KEY, f"{np.count_nonzero(~self._is_kept):,}",
            )  # fmt: skip
        elif self._next:
            timeouts = self._ends & ~self._terminated
            if detection.has_resets_as_final_observations(self._observations, self._next, timeouts):
                self._has_successor[:-1] = ~timeouts[:-1]
                log.warning(
                    "%s: at each time-out, next_observations holds the next episode's first observation, and is not used "
                    "there. Log info['final_obs'] in its place.", KEY,
                )  # fmt: skip
        elif detection.has_filler_first_actions(self._actions, self._rewards, self._ends):
            problem = (
                "every episode begins with an action and a reward of 0, as when a row holds the action that led to its "
                "observation (Dreamer's layout, with is_first). Each row needs the action taken at its observation: shift "
                "actions, rewards and terminals up by one row, and drop each episode's last row."
            )
            # A controller with discrete actions may well begin every episode with action 0.
            if has_is_first and self._actions.dtype.kind == "f":
                raise SettingError(KEY, problem)
            if has_is_first or self._rewards[~self._ends].any():
                log.warning("%s: %s", KEY, problem)

    def _leave_out_unknown_outcomes(self, looks_for_payouts: bool) -> None:
        """A TD target at a time-out needs the next observation."""
        lost = self._ends & ~self._terminated & ~self._has_successor & self._is_kept
        self._is_kept &= ~lost
        if (count := np.count_nonzero(lost)) < 2:
            return
        if looks_for_payouts and detection.pays_at_the_end(self._rewards, lost, self._ends):
            raise SettingError(
                KEY,
                "episodes pay their rewards in their last step, which cannot be used: it is a time-out with no next "
                "observation. If the task ends there, flag it in terminals, or for a table in data.terminal. If it would go "
                "on, add next_observations.",
            )
        log.info("The last steps of %s timed-out episodes have no next observation, and are left out.", f"{count:,}")


def _check_shapes(columns: dict[str, Column]) -> None:
    shape = columns["observations"].shape
    for name, column in columns.items():
        if column.dtype.kind not in "biuf" or not column.shape or 0 in column.shape:
            raise SettingError(
                KEY, f"{name} must be numbers with a row for each step, and is {column.dtype} of shape {column.shape}."
            )
        width = columns["observations"].width if name.endswith("observations") else 1
        if column.shape[0] != shape[0] or not (column.width == width or name.startswith("action")):
            raise SettingError(
                KEY,
                f"{name} has shape {column.shape}, and observations has {shape}. Each array needs a row for each step, "
                "with all episodes end to end.",
            )


def _ends_in(name: str, column: Column, rows: int) -> Array | None:
    """For each row but the last, whether this column says that an episode ends there. `None` if it does not say."""
    is_flat = column.shape[:1] == (rows,) and column.width == 1 and column.dtype.kind in "biuf"
    if not is_flat or name not in (*_END_FLAGS, *_START_FLAGS, *_EPISODE_IDS):
        return None
    values = column.flat()
    if name in _EPISODE_IDS:
        return np.asarray(values[1:] != values[:-1])
    return (values[1:] if name in _START_FLAGS else values[:-1]) == 1 if np.isin(values, (0, 1)).all() else None
