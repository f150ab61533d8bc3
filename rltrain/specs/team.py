"""Several agents as one env: the layout of their joint observation, action and mask.

The observation is a `Dict` with each agent's own and with `PRESENT`, and the action is a `Dict` with each agent's own.
Agents with equal spaces form a group and are adjacent, so a group's columns of an action or a mask are adjacent too.
"""

import itertools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.specs.spaces import EnvSpec, space_tree, tree_space
from rltrain.utils.trees import Array, Tree, tree_map

PRESENT = "is_present"
"""A flag for each agent. An absent agent's observation is a placeholder, and its action never reaches the env."""
REWARDS = "rewards"
"""The key of `info` that has each agent's own reward."""
RETURNS = "agent_returns"
"""The key of `info` that has each agent's own return, at an episode's last step."""


def team_spec(members: Mapping[str, EnvSpec]) -> EnvSpec:
    groups: list[list[str]] = []
    for name, spec in members.items():
        if group := next((group for group in groups if _are_alike(members[group[0]], spec)), None):
            group.append(name)
        else:
            groups.append([name])
    names = list(itertools.chain(*groups))
    observations = [(name, members[name].observation_space) for name in names]
    return EnvSpec(
        spaces.Dict([*observations, (PRESENT, spaces.MultiBinary(len(names)))]),
        spaces.Dict([(name, members[name].action_space) for name in names]),
        group_sizes=tuple(map(len, groups)),
    )


def _are_alike(first: EnvSpec, second: EnvSpec) -> bool:
    """Equal `Dict` spaces may differ in the order of their keys, which the hash holds."""
    return first == second and first.hash == second.hash


class Team:
    def __init__(self, spec: EnvSpec) -> None:
        observations, actions = space_tree(spec.observation_space), space_tree(spec.action_space)
        self.members = {name: EnvSpec(tree_space(observations[name]), tree_space(actions[name])) for name in actions}
        names = iter(self.members)
        self.groups = [list(itertools.islice(names, size)) for size in spec.group_sizes]
        self.group_specs = [self.members[group[0]] for group in self.groups]
        self.one_of_each = EnvSpec(
            spaces.Tuple([own.observation_space for own in self.group_specs]),
            spaces.Tuple([own.action_space for own in self.group_specs]),
        )
        """The spaces of one agent from each group, which is what there is to learn."""
        self._mask_size = spec.mask_size
        self.mask_columns = self._columns([own.mask_size for own in self.members.values()])
        self.continuous_columns = self._columns([own.actions.layout.continuous_dims for own in self.members.values()])
        self.placeholders = {name: tree_map(_placeholder, observations[name]) for name in self.members}
        self._idle_actions: dict[str, Tree] = tree_map(_placeholder, actions)

    def joint_observation(self, observations: Mapping[str, Tree]) -> dict[str, Tree]:
        """From those of the agents that are present."""
        present = np.array([name in observations for name in self.members], np.int8)
        return self.placeholders | dict(observations) | {PRESENT: present}

    def joint_mask(self, masks: Mapping[str, Any], is_final: bool = False) -> Array:
        """An agent with no mask may do anything. Raises a `ValueError` that names the agent.

        A final mask that allows nothing counts as none, since it would otherwise end the whole team's value.
        """
        joint = np.ones(self._mask_size, np.bool_)
        for name, mask in masks.items():
            actions = self.members[name].actions
            try:
                if not actions.layout.discrete_sizes:
                    raise ValueError("no part of them is discrete")
                flat = actions.flat_mask(mask)
            except ValueError as error:
                space = self.members[name].action_space
                raise ValueError(f"the action mask of agent {name!r} does not fit {space}: {error}.") from None
            if actions.layout.allow_an_action(flat[None])[0]:
                joint[self.mask_columns[name]] = flat
            elif not is_final:
                raise ValueError(f"the action mask of agent {name!r} {actions.why_no_action(flat)}.")
        return joint

    def joint_action(self, actions: Mapping[str, Tree]) -> dict[str, Tree]:
        return self._idle_actions | dict(actions)

    def own_action(self, name: str, joint: Mapping[str, Tree], as_int: Callable[[int], int]) -> Tree:
        is_discrete = isinstance(self.members[name].action_space, spaces.Discrete)
        return as_int(int(joint[name])) if is_discrete else joint[name]

    def by_name(self, by_agent: Any, what: str) -> dict[str, Any]:
        """A user's dict, whose keys may be ids of any type. Raises `ValueError`."""
        if not isinstance(by_agent, Mapping):
            raise ValueError(f"a team's {what} must be a dict by agent, not a {type(by_agent).__name__}.")
        if unknown := [agent for agent in by_agent if str(agent) not in self.members]:
            raise ValueError(f"the team has no agent {unknown[0]!r}. It has {', '.join(self.members)}.")
        return {str(agent): value for agent, value in by_agent.items()}

    def present_in(self, observation: Mapping[str, Tree]) -> list[str]:
        return list(itertools.compress(self.members, observation[PRESENT]))

    def pooled(self, observations: Mapping[str, Tree]) -> Tree:
        """From a batch of joint observations, those of each group's present agents, as a batch of `one_of_each`."""
        present = zip(self.members, observations[PRESENT].T != 0, strict=True)
        rows = {name: tree_map(itemgetter(at), observations[name]) for name, at in present}
        return tuple(tree_map(lambda *parts: np.concatenate(parts), *map(rows.get, group)) for group in self.groups)

    def _columns(self, sizes: list[int]) -> dict[str, slice]:
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return dict(zip(self.members, itertools.starmap(slice, edges), strict=True))


def _placeholder(space: Any) -> Array:
    """A value within the space."""
    if isinstance(space, spaces.Box):
        return np.asarray(np.clip(0, space.low, space.high), space.dtype)
    return np.full(space.shape, getattr(space, "start", 0), space.dtype)
