"""The model of a team, and that of one of its agents alone."""

import copy
import dataclasses
from typing import Any

import torch

from rltrain.learning.agent import Hyper, State, Update, UpdateFunction
from rltrain.learning.model import Batch, Model
from rltrain.networks.inputs import Inputs
from rltrain.networks.noise import Noise
from rltrain.networks.team import Members, as_groups, with_absent_filled
from rltrain.specs.spaces import EnvSpec, Space, space_tree
from rltrain.specs.team import Team
from rltrain.utils.trees import Tree, leaves, tree_map

_EVER_MASKED = "ever_masked"


class TeamModel(Model):
    """Its normaliser has one set of statistics for each group, and its agent gets observations as `Groups`."""

    def __init__(self, spec: EnvSpec, has_masks: bool, *arguments: Any) -> None:
        self.team = Team(spec)
        super().__init__(spec, has_masks, *arguments)
        self.normalizer.team = self.team
        if has_masks:
            self.learned[_EVER_MASKED] = self.state[_EVER_MASKED] = torch.zeros(spec.mask_size, device=self.device)

    def update(self, function: UpdateFunction, state: State, batch: Batch, noise: Noise, hyper: Hyper) -> Update:
        if batch.masks is not None:
            state = state | {_EVER_MASKED: state[_EVER_MASKED].maximum(1 - batch.masks.float().amin(0))}
        return super().update(function, state, batch, noise, hyper)

    def was_masked(self, name: str) -> bool:
        """Whether a mask has restricted this agent in training."""
        return self.has_masks and bool(self.state[_EVER_MASKED][self.team.mask_columns[name]].any())

    def prepare_batch(self, state: State, batch: Batch) -> Batch:
        batch = super().prepare_batch(state, batch)
        if not self.agent.layout.continuous_dims:
            return batch
        return dataclasses.replace(batch, states=with_absent_filled(batch.states))

    def _input_space(self) -> Space:
        return self.team.one_of_each.observation_space

    def _prepare(self, state: State, observations: Tree, carry: Tree = None) -> Tree:
        prepare = super()._prepare
        return as_groups(self.team, observations, lambda stacked: prepare(state, stacked))


class MemberModel(Model):
    """An ordinary model, from one agent's observation to its action. It shares the team's weights, and can only act."""

    def __init__(self, model: TeamModel, name: str, gives_masks: bool) -> None:
        """An agent that was not known to give masks takes one too, if a mask has ever restricted it."""
        team = model.team
        vars(self).update(vars(model), spec=team.members[name], agent=copy.copy(model.agent))
        self._group, role = next((at, names.index(name)) for at, names in enumerate(team.groups) if name in names)
        self._roles, self.agent.layout = slice(role, role + 1), self.spec.actions.layout
        self.has_masks = gives_masks or model.was_masked(name)
        self._inputs = Inputs(self._as_normalised(self.spec.observation_space), model.device)
        if self.agent.layout.continuous_dims:
            own_range = tree_map(lambda part: part[team.continuous_columns[name]], model.learned["action_range"])
            self.learned = model.learned | {"action_range": own_range}
        # The normaliser numbers the arrays of all groups in one sequence.
        counts = [len(leaves(space_tree(spec.observation_space))) for spec in team.group_specs]
        first, statistics = sum(counts[: self._group]), model.state["normalizer"]
        keys = {f"observation{at}": f"observation{first + at}" for at in range(counts[self._group])}
        self.state = self.learned | {
            "normalizer": {new: statistics[old] for new, old in keys.items() if old in statistics}
        }

    def _prepare(self, state: State, observations: Tree, carry: Tree = None) -> Tree:
        return {self._group: Members(super()._prepare(state, observations), torch.ones(1, 1, 1), self._roles)}
