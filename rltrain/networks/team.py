"""Networks for a team. All that decides an agent's action reads that agent's own observation alone.

The agents of a group share their networks, and are rows of one batch. A learned embedding tells them apart.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rltrain.networks.control_heads import OUTPUT_GAIN, FactoredQ, body_and_layers
from rltrain.networks.encoders import EncoderFactory, feature_size
from rltrain.networks.layers import dense
from rltrain.networks.magnified import Components, MagnifiedObservations, holds_measurements
from rltrain.networks.slopes import Slopes
from rltrain.specs.spaces import Space, space_tree
from rltrain.specs.team import PRESENT, Team
from rltrain.utils.trees import Tree, leaves, tree_map

_MOST_ROLE_INPUTS = 8
_HIDDEN_AFTER_OWN_ENCODER = [128]


class Members(NamedTuple):
    """Agents of one group."""

    observations: Tree
    """[batch * agents, ...]"""
    present: Tensor
    """[batch, agents, 1]"""
    roles: slice = slice(None)
    """Which of the group's agents these are."""
    extra: tuple[Tensor, ...] = ()
    """Their magnified inputs, if any."""


Groups: TypeAlias = dict[int, Members]
"""What a team's networks take in place of an observation. To act, any of the agents will do."""


def as_groups(team: Team, observations: Tree, prepare: Callable[[Tree], Tree]) -> Groups:
    """`prepare` takes and gives observations of `team.one_of_each`."""
    present = (observations[PRESENT] != 0).float()[..., None].split(list(map(len, team.groups)), dim=1)
    stacked = [
        tree_map(lambda *parts: torch.stack(parts, dim=1).flatten(0, 1), *(observations[name] for name in group))
        for group in team.groups
    ]
    return dict(enumerate(map(Members, prepare(tuple(stacked)), present)))


def with_absent_filled(groups: Groups) -> Groups:
    """Each absent agent borrows the observation of a present one from elsewhere in the batch.

    No value depends on it, and the batch's statistics, such as its entropy, are then free of placeholders.
    """

    def filled(members: Members) -> Members:
        flags = members.present.flatten()
        rows = torch.arange(len(flags), device=flags.device).where(flags > 0, flags.argmax(0)).cummax(0).values
        return members._replace(observations=tree_map(lambda part: part.index_select(0, rows), members.observations))

    return {index: filled(members) for index, members in groups.items()}


class TeamNetworks:
    """Builds a team's actor and critics, and stands in for `Components`.

    Each group has components of its own, so that neither they nor an imputed reading mix two agents' measurements.
    """

    def __init__(self, team: Team, encoder: EncoderFactory, space: Space, magnifies: bool, limits: int) -> None:
        assert isinstance(space, spaces.Tuple)
        self._team, self._encoder, self.space, self._limits = team, encoder, space, limits
        self._groups = [Components(encoder, own, magnifies) for own in space]
        measured = [any(map(holds_measurements, leaves(space_tree(own)))) for own in space]
        # The normaliser marks wild readings for all groups or for none, and only components can impute them.
        if any(has and not group.size for has, group in zip(measured, self._groups, strict=True)):
            self._groups = [Components(encoder, own, False) for own in space]
        self.size = sum(group.size for group in self._groups)

    def actor(self) -> nn.Module:
        dims = [spec.actions.layout.continuous_dims for spec in self._team.group_specs]
        return _Actor({str(at): self._network(at, 0, 2 * own, has_norm=False) for at, own in enumerate(dims) if own})

    def critics(self, count: int) -> "_Critics":
        layouts = [spec.actions.layout for spec in self._team.group_specs]
        horizons = 1 if any(layout.discrete_sizes for layout in layouts) else 2

        def critic() -> _Critic:
            sizes = enumerate((layout.continuous_dims, 2 * horizons + layout.mask_size) for layout in layouts)
            return _Critic(
                [self._network(group, actions, outputs) for group, (actions, outputs) in sizes],
                2 * horizons,
                self._limits,
            )

        return _Critics([critic() for _ in range(count)], horizons)

    def initial(self) -> Tree:
        return {str(index): group.initial() for index, group in enumerate(self._groups) if group.size}

    def __call__(self, statistics: Tree, groups: Groups) -> MagnifiedObservations:
        magnified = dict(groups)
        for index, members in groups.items():
            if str(index) in statistics:
                own = self._groups[index](statistics[str(index)], members.observations)
                magnified[index] = members._replace(observations=own.observations, extra=tuple(own.extra))
        return MagnifiedObservations(magnified, [])

    def updated(self, statistics: Tree, groups: Groups, rate: Tensor) -> Tree:
        return {
            key: self._groups[int(key)].updated(own, groups[int(key)].observations, rate)
            for key, own in statistics.items()
        }

    def _network(self, group: int, actions: int, outputs: int, has_norm: bool = True) -> "_GroupNetwork":
        space, agents, extra = self.space[group], len(self._team.groups[group]), 2 * self._groups[group].size
        head = functools.partial(_Head, outputs=outputs, limits=self._limits)
        return _GroupNetwork(self._encoder(space), space, agents, extra, actions, head, has_norm)


class _Head(nn.Linear):
    """Under limits, its outputs are linear in the offsets of their multipliers too."""

    def __init__(self, features: int, outputs: int, limits: int) -> None:
        super().__init__(features, outputs)
        self.limit_slopes = Slopes(features, outputs, limits) if limits else None

    def forward(self, input: Tensor, *offsets: Tensor) -> Tensor:
        """`input` is [batch, agents, features]."""
        output = super().forward(input)
        return output + self.limit_slopes(input, offsets[0][:, None]) if self.limit_slopes else output


class _GroupNetwork(nn.Module):
    def __init__(
        self,
        encoder: nn.Module,
        space: Space,
        agents: int,
        extra: int,
        actions: int,
        head: Callable[[int], _Head],
        has_norm: bool,
    ) -> None:
        super().__init__()
        self.body, widths, activation, norm = body_and_layers(encoder, _HIDDEN_AFTER_OWN_ENCODER)
        self.stack = functools.partial(dense, widths=widths, activation=activation, norm=norm if has_norm else None)
        # Each action comes twice, once magnified.
        self.actions, self.inputs = actions, feature_size(self.body, space) + extra + 2 * actions
        role_inputs = min(agents, _MOST_ROLE_INPUTS)
        self.roles = nn.Parameter(torch.randn(agents, role_inputs) / math.sqrt(role_inputs))
        self.hidden, self.features = self.stack(self.inputs + role_inputs), [self.inputs + role_inputs, *widths][-1]
        self.output = head(self.features)

    def forward(self, members: Members, actions: Sequence[Tensor], *offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each agent's inputs and outputs, as [batch, agents, ...]."""
        shape = (-1, members.present.shape[1])
        observed = [part.unflatten(0, shape) for part in (self.body(members.observations), *members.extra)]
        inputs, roles = torch.cat([*observed, *actions], dim=2), self.roles[members.roles]
        features = self.hidden(torch.cat([inputs, roles.expand(inputs.shape[0], -1, -1)], dim=2).flatten(0, 1))
        return inputs, self.output(features.unflatten(0, shape), *offsets)


class _Actor(nn.Module):
    """Gives the means of all continuous dimensions, and then their log standard deviations."""

    def __init__(self, networks: dict[str, _GroupNetwork]) -> None:
        super().__init__()
        self.groups = nn.ModuleDict(networks)

    def forward(self, inputs: Groups | tuple[Groups, Tensor]) -> Tensor:
        groups, *offsets = inputs if isinstance(inputs, tuple) else (inputs,)
        halves = []
        for index, members in groups.items():
            if str(index) in self.groups:
                output = self.groups[str(index)](members, (), *offsets)[1]
                # Nothing but the entropy bonus would act on an absent agent's output.
                halves.append(output.where(members.present > 0, output.detach()).chunk(2, dim=2))
        return torch.cat([half.flatten(1) for parts in zip(*halves, strict=True) for half in parts], dim=1)


class _Critics(nn.Module):
    """In place of `FactoredCritics`."""

    def __init__(self, critics: list["_Critic"], horizons: int) -> None:
        super().__init__()
        self.critics, self.horizons = nn.ModuleList(critics), horizons

    def forward(self, groups: Groups, continuous: Tensor | None, *offsets: Tensor) -> FactoredQ:
        # Values and advantages stay apart, so that a trace which only acts leaves out all that serves the values.
        outputs = zip(*(critic(groups, continuous, *offsets) for critic in self.critics), strict=True)
        values, advantages = (torch.stack(parts, dim=1) for parts in outputs)
        heads = [
            FactoredQ(own[..., 0] * OUTPUT_GAIN, own[..., 1], advantages * OUTPUT_GAIN) for own in values.split(2, 2)
        ]
        return heads[0]._replace(short=heads[1] if self.horizons == 2 else None)


class _Critic(nn.Module):
    """Gives the team's value with its error scale, for each horizon, and the advantages of every agent.

    As in VDN (Sunehag et al. 2018), the value holds a term from each agent's own network, which also gives that agent's
    advantages. One more term sees the observations and the continuous actions of all agents, as in MADDPG (Lowe et al.
    2017). It has no part in acting.
    """

    def __init__(self, networks: list[_GroupNetwork], value_outputs: int, limits: int) -> None:
        super().__init__()
        self._value_outputs, self._agents = value_outputs, sum(len(network.roles) for network in networks)
        self._dims, self.groups = [network.actions for network in networks], nn.ModuleList(networks)
        inputs = sum(len(network.roles) * (network.inputs + 1) for network in networks)
        self.central = networks[0].stack(inputs)
        self.output = _Head(networks[0].features if self.central else inputs, value_outputs, limits)
        for layer in (self.output, *(network.output for network in networks)):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, groups: Groups, continuous: Tensor | None, *offsets: Tensor) -> tuple[Tensor, Tensor]:
        """`continuous` has the agents' actions, and then the same actions magnified."""
        values, advantages, seen, start = [], [], [], 0
        for index, members in groups.items():
            agents, dims, actions = members.present.shape[1], self._dims[index], []
            if continuous is not None and dims:
                halves = (half[:, start : start + agents * dims] for half in continuous.chunk(2, dim=1))
                actions, start = [half.unflatten(1, (agents, dims)) for half in halves], start + agents * dims
            inputs, output = (part * members.present for part in self.groups[index](members, actions, *offsets))
            values.append(output[..., : self._value_outputs].sum(1) / self._agents)
            advantages += (
                [output[..., self._value_outputs :].flatten(1)] if output.shape[2] > self._value_outputs else []
            )
            seen += [inputs.flatten(1), members.present.flatten(1)]
        if sum(members.present.shape[1] for members in groups.values()) == self._agents:
            values.append(self.output(self.central(torch.cat(seen, dim=1))[:, None], *offsets)[:, 0])
        return sum(values[1:], values[0]), torch.cat(advantages, dim=1) if advantages else values[0][:, :0]
