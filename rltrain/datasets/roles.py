"""Which of a table's columns play which part in a step, and the table that `rltrain record` writes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rltrain.datasets.minari_format import Episode
from rltrain.specs.columns import action_columns, observation_columns, to_columns
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

_OUTCOMES, _NEXT, _MASK = ("reward", "terminated", "truncated"), "next_", "action_mask_"
_MOST_COLUMNS = 4000


@dataclass(frozen=True)
class Roles:
    """The first seven are the `data` section's keys. The others are set only for a table that `rltrain record` wrote."""

    observations: Sequence[str] = ()
    actions: Sequence[str] = ()
    reward: str | None = None
    time: str | None = None
    episode: str | None = None
    terminal: str | None = None
    missing: Sequence[float | str] | None = None
    next_observations: Sequence[str] = ()
    masks: Sequence[str] = ()
    is_recorded: bool = False

    def completed_by(self, header: list[str]) -> "Roles":
        """Fills in what was not named, if the header is one of `recorded_header`'s."""
        names = [name.removeprefix("'") for name in header]
        observations = [name for name in names if _NEXT + name in names]
        if not (observations and {"episode", "step", *_OUTCOMES} <= set(names)):
            return self
        actions = names[names.index(observations[-1]) + 1 : names.index("reward")]
        return replace(
            self,
            observations=self.observations or observations,
            actions=self.actions or actions,
            reward=self.reward or "reward",
            episode=self.episode or "episode",
            terminal=self.terminal or "terminated",
            next_observations=[_NEXT + name for name in chosen]
            if set(chosen := self.observations or observations) <= set(observations)
            else (),
            masks=[name for name in names if re.fullmatch(rf"{_MASK}\d+", name)],
            is_recorded=True,
        )


def recorded_header(spec: EnvSpec, has_masks: bool) -> list[str]:
    """`spec` is that of one frame. A table's own names give way to numbered ones if two columns would be alike."""
    observations, masks = observation_columns(spec), [f"{_MASK}{n}" for n in range(spec.mask_size * has_masks)]
    header = ["episode", "step", *observations, *action_columns(spec), *_OUTCOMES]
    header += [*(_NEXT + name for name in observations), *masks]
    if spec.observation_names and len(set(header)) < len(header):
        return recorded_header(replace(spec, observation_names=(), action_names=()), has_masks)
    if len(header) > _MOST_COLUMNS or len(set(header)) < len(header):
        problem = "too many columns" if len(header) > _MOST_COLUMNS else "two columns of one name"
        raise SettingError(
            "--output", f"a table would have {problem}, since the env {spec}. Name a folder, for Minari."
        )
    return header


def recorded_rows(spec: EnvSpec, episodes: Iterable[Episode], has_masks: bool) -> Iterator[list[Array]]:
    """For each episode, a vector for each of `recorded_header`'s names."""
    for number, episode in enumerate(episodes):
        steps, states = np.arange(len(episode.rewards)), to_columns(spec.observation_space, episode.observations)
        is_last = steps == steps[-1]
        yield [
            np.full_like(steps, number),
            steps,
            *(column[:-1] for column in states),
            *to_columns(spec.action_space, episode.actions),
            episode.rewards.astype(np.float32),
            is_last & episode.is_terminated,
            is_last & (not episode.is_terminated),
            *(column[1:] for column in states),
            *(episode.masks[:-1].T if has_masks else ()),
        ]
