"""A PettingZoo `ParallelEnv` as one Gymnasium env, whose reward is the sum of its agents' rewards."""

import copy
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from rltrain.envs.compat import allow_short_reset, discrete_action
from rltrain.envs.engine import BadOutputError
from rltrain.envs.outputs import missed_mask
from rltrain.specs.info import SUCCESS_KEYS, Info, as_number
from rltrain.specs.spaces import MASK_KEY, EnvSpec, has_mask_key
from rltrain.specs.team import PRESENT, RETURNS, REWARDS, Team, team_spec
from rltrain.utils.errors import RltrainError, SettingError

_RESET = ("observations", "infos")
_STEP = ("observations", "rewards", "terminations", "truncations", "infos")
_RESERVED = (PRESENT, REWARDS, RETURNS, MASK_KEY)
_MASK_SOURCES = f"{MASK_KEY!r} in that agent's own info or observation"


def is_parallel_env(env: Any) -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].ParallelEnv)


class TeamEnv(gym.Env[Any, Any]):
    """An episode lasts while any agent is present. In the joint spaces, an agent goes by its id as text."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        allow_short_reset(env)
        ids = list(getattr(env, "possible_agents", ()))
        self.ids = {str(agent): agent for agent in ids}
        if not ids or len(self.ids) < len(ids) or self.ids.keys() & _RESERVED:
            raise SettingError(
                "env.id",
                f"possible_agents must list every agent, each by a name of its own other than {', '.join(_RESERVED)}, "
                f"but it is {ids}.",
            )
        spaces = {name: (env.observation_space(agent), env.action_space(agent)) for name, agent in self.ids.items()}
        self.joint_spec = team_spec({name: _member_spec(name, *both) for name, both in spaces.items()})
        self.observation_space, self.action_space = self.joint_spec.observation_space, self.joint_spec.action_space
        self.team, self._names = Team(self.joint_spec), {agent: name for name, agent in self.ids.items()}
        self._keyed = {name for name, both in spaces.items() if has_mask_key(*both)}
        self.masked_agents = set(self._keyed)
        """Those that are known to give an action mask."""
        self.warnings: list[str] = []
        self._searched: set[str] = set()
        """The agents whose output has been searched for a mask under another name."""
        self._present: list[Any] = []
        self._last_seen: dict[str, Any] = {}
        """The final observation of each agent that has left, which is a closer placeholder than zeros."""
        self._outcomes: dict[Any, dict[str, Any]] = {}
        """The success of each agent that has left, which still counts at the episode's end."""
        self._returns: dict[str, float] = {}

    @staticmethod
    def among(layers: Sequence[Any]) -> "TeamEnv | None":
        return next((layer for layer in layers if isinstance(layer, TeamEnv)), None)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = _checked("reset()", _RESET, self.env.reset(seed=seed), ())
        self._present, self._last_seen, self._outcomes, self._returns = self._listed(), {}, {}, {}
        if not self._present:
            raise BadOutputError("reset() must leave at least one agent in `agents`.")
        return self._observation("reset()", observations, self._present), self._masks(
            observations, infos, self._present
        )

    def step(self, action: Any) -> Any:
        acting = self._present
        actions = {agent: self.team.own_action(self._names[agent], action, discrete_action) for agent in acting}
        observations, rewards, terminations, truncations, infos = _checked(
            "step()", _STEP, self.env.step(actions), acting
        )
        ended = [agent for agent in acting if _has_ended(agent, terminations, truncations)]
        self._present = self._remaining(acting, ended)
        for agent in self._present:
            if agent not in acting and _has_ended(agent, terminations, truncations):
                raise BadOutputError(f"agent {agent!r} has joined `agents`, but is terminated or truncated.")
        self._last_seen |= {self._names[agent]: copy.deepcopy(observations[agent]) for agent in ended}
        # A truncated episode's value goes on from the agents that the truncation stopped.
        shown = self._present or [agent for agent in ended if not terminations[agent]]
        paid = {self._name_of(agent, "rewards"): _number(agent, reward) for agent, reward in rewards.items()}
        reward = math.fsum(paid.values())
        self._returns |= {name: self._returns.get(name, 0) + own for name, own in paid.items()}
        info = self._joint_info(infos, ended) | {REWARDS: paid} | self._masks(observations, infos, shown)
        info |= {} if self._present else {RETURNS: dict(self._returns)}
        is_truncated = bool(shown) and not self._present
        return self._observation("step()", observations, shown), reward, not shown, is_truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def joint_rule(self, rule: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """A controller that takes and gives dicts by agent, as one for the joint spaces."""

        def act(joint: Any, mask: Any) -> Any:
            names = [self._names[agent] for agent in self._present]
            masks = {name: mask[self.team.mask_columns[name]] for name in names if name in self.masked_agents}
            own = {
                name: joint[name] | {MASK_KEY: masks[name]} if name in self._keyed else joint[name] for name in names
            }
            arguments = ({self.ids[name]: part for name, part in parts.items()} for parts in (own, masks))
            actions = self.team.by_name(rule(*arguments), "actions")
            if missing := [name for name in names if name not in actions]:
                raise ValueError(f"it gave no action for agent {missing[0]!r}.")
            return self.team.joint_action({name: actions[name] for name in names})

        return act

    def _listed(self) -> list[Any]:
        if (agents := getattr(self.env, "agents", None)) is None:
            raise BadOutputError("a ParallelEnv must keep the agents that are present in its attribute `agents`.")
        return [self.ids[self._name_of(agent, "`agents`")] for agent in agents]

    def _name_of(self, agent: Any, place: str) -> str:
        if agent not in self._names:
            raise BadOutputError(f"agent {agent!r} is in its {place}, but not in possible_agents.")
        return self._names[agent]

    def _remaining(self, acting: list[Any], ended: list[Any]) -> list[Any]:
        listed = self._listed()
        # Many envs leave the list as it is at an episode's last step, where that is unambiguous.
        if len(ended) == len(acting) and set(listed) <= set(acting):
            return []
        for agent in acting:
            if agent in ended and agent in listed:
                raise BadOutputError(f"agent {agent!r} is terminated or truncated, but is still in `agents`.")
            if agent not in ended and agent not in listed:
                raise BadOutputError(f"agent {agent!r} has left `agents`, but is neither terminated nor truncated.")
        return listed

    def _observation(self, call: str, observations: Mapping[Any, Any], shown: list[Any]) -> dict[str, Any]:
        _require(call, "observations", observations, shown)
        own = {self._names[agent]: observations[agent] for agent in shown}
        return self.team.joint_observation(own) | self._last_seen | own

    def _masks(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], shown: list[Any]) -> dict[str, Any]:
        """A team with discrete actions always has a mask, since an agent that joins later may bring one."""
        if not self.joint_spec.mask_size:
            return {}
        if MASK_KEY in infos or MASK_KEY in observations:
            raise BadOutputError(
                f"{MASK_KEY!r} is beside the agents in its results. Give each mask as {_MASK_SOURCES}."
            )
        for key in infos.keys() - self._names.keys():
            if isinstance(infos[key], Mapping) and MASK_KEY in infos[key]:
                self._name_of(key, "infos with an action mask")
        masks, is_final = {}, not self._present
        for agent in shown:
            name = self._names[agent]
            if not self.team.members[name].mask_size:
                continue
            places = [place for place in (observations.get(agent), infos.get(agent)) if isinstance(place, Mapping)]
            if given := [place[MASK_KEY] for place in places if place.get(MASK_KEY) is not None]:
                masks[name] = given[0]
            elif name in self.masked_agents and not is_final:
                raise BadOutputError(f"agent {agent!r} has an action mask at some steps, but gave none at this one.")
            elif not (self.warnings or name in self._searched):
                self._searched.add(name)
                found = missed_mask([self.env], observations.get(agent), infos.get(agent) or (), _MASK_SOURCES)
                self.warnings = [f"For agent {agent!r}, {warning}" for warning in found]
        self.masked_agents.update(() if is_final else masks)
        try:
            return {MASK_KEY: self.team.joint_mask(masks, is_final)}
        except ValueError as error:
            raise BadOutputError(str(error)) from None

    def _joint_info(self, infos: Mapping[Any, Any], ended: list[Any]) -> dict[Any, Any]:
        """Each agent's `info` under its name, and beside those, each number's sum over the agents."""
        own = {agent: info for agent, info in infos.items() if agent in self._names and isinstance(info, Mapping)}
        for agent in filter(own.__contains__, ended):
            self._outcomes[agent] = {key: as_number(own[agent][key]) for key in SUCCESS_KEYS if key in own[agent]}
        own |= {agent: {**outcome, **own.get(agent, {})} for agent, outcome in self._outcomes.items()}
        return _summed(list(own.values())) | {
            self._names.get(key, key): info for key, info in infos.items() if key != MASK_KEY
        }


def _member_spec(name: str, observation_space: Any, action_space: Any) -> EnvSpec:
    try:
        return EnvSpec.without_mask(observation_space, action_space)
    except RltrainError as error:
        problem = str(error).partition(". ")[0]
        raise SettingError("env.id", f"for agent {name!r}: {problem}. Wrap the env inside your factory.") from None


def _checked(call: str, parts: Sequence[str], result: Any, acting: Sequence[Any]) -> Any:
    if not (isinstance(result, tuple | list) and [isinstance(part, Mapping) for part in result] == [True] * len(parts)):
        raise BadOutputError(f"{call} must return ({', '.join(parts)}), each a dict by agent.")
    for name, by_agent in zip(parts, result, strict=True):
        # An env with nothing to report may leave every agent out of its infos.
        if name != "infos" or any(agent in by_agent for agent in acting):
            _require(call, name, by_agent, acting)
    return result


def _require(call: str, name: str, by_agent: Mapping[Any, Any], agents: Sequence[Any]) -> None:
    for agent in agents:
        if agent not in by_agent:
            raise BadOutputError(f"agent {agent!r} is missing from the {name} that {call} returned.")


def _has_ended(agent: Any, terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]) -> bool:
    flags = {"termination": terminations.get(agent, False), "truncation": truncations.get(agent, False)}
    for name, flag in flags.items():
        if as_number(flag) not in (0, 1):
            raise BadOutputError(f"the {name} of agent {agent!r} must be one bool, not {flag!r}.")
    return any(flags.values())


def _number(agent: Any, reward: Any) -> float:
    if (number := as_number(reward)) is None or not math.isfinite(number):
        raise BadOutputError(f"the reward of agent {agent!r} must be one finite number, not {reward!r}.")
    return number


def _summed(infos: Sequence[Info]) -> dict[Any, Any]:
    """Success is averaged instead, so that it remains a rate.

    Where one agent's value is no number, it takes the place of the sum, so that a limit cannot overlook that agent.
    """
    numbers, nested, others = defaultdict(list), defaultdict(list), {}
    for key, value in (item for info in infos for item in info.items() if item[0] != MASK_KEY):
        if isinstance(value, Mapping):
            nested[key].append(value)
        elif (number := as_number(value)) is not None:
            numbers[key].append(number)
        elif value is not None:
            others[key] = value
    sums = {key: sum(values) / (len(values) if key in SUCCESS_KEYS else 1) for key, values in numbers.items()}
    others |= {key: _summed(values) for key, values in nested.items()}
    return sums | {key: value for key, value in others.items() if key in sums or key in nested}
