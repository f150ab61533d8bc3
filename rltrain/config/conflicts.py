"""The features that cannot be combined. Any pair that is not listed here works."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rltrain.config.schema import AUTO, Config
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import LIVE_PREFIX


@dataclass(frozen=True)
class Feature:
    key: str
    """The config key that a refusal blames."""
    name: str
    """What a refusal calls it, after "does not work with"."""
    is_on: Callable[[Config, EnvSpec | None], object]


ON_POLICY = Feature("agent", "an on-policy agent", lambda c, _: c.agent.cls.is_on_policy)
MEMORYLESS_AGENT = Feature("agent", "{agent}", lambda c, _: c.agent.cls.memory_losses is None)
MEMORY = Feature("network.memory", "network.memory", lambda c, _: c.network.has_memory)
HISTORY = Feature("network.history", "network.history", lambda c, _: c.network.history)
ACTION_LIMIT = Feature("env.max_action_change", "env.max_action_change", lambda c, _: c.env.max_action_change)
OWN_NETWORK = Feature(
    "network", "a network of your own", lambda c, _: not (c.network.is_built_in or c.network.has_memory)
)
DATA = Feature("data.source", "data.source", lambda c, _: c.data.source)
HINDSIGHT = Feature("buffer.hindsight", "buffer.hindsight", lambda c, _: c.buffer.hindsight not in (None, 0, AUTO))
PRIORITY_RULE = Feature("buffer.priority", "buffer.priority", lambda c, _: c.buffer.get("priority"))
OWN_BUFFER = Feature("buffer", "a buffer of your own", lambda c, _: not is_composable(c.buffer.cls))
CUDA = Feature("device", "device=cuda", lambda c, _: c.uses_gpu)
DEVICE_REPLAY = Feature(
    "trainer.replay_on", "replay on a GPU", lambda c, _: c.uses_gpu and c.trainer.replay_on == "device"
)
RAY = Feature("sampler", "sampler=ray", lambda c, _: c.on_ray)
GAME = Feature("env", "two-player games", lambda _, spec: spec and spec.is_game)
TEAM = Feature("env", "a team of agents", lambda _, spec: spec and spec.is_team)
SOLO_AGENT = Feature("agent", "{agent}", lambda c, _: not c.agent.cls.trains_teams)
FRAME_STACK = Feature("env.frame_stack", "env.frame_stack", lambda c, _: c.env.frame_stack > 1)
NO_ENV = Feature("env", "data alone, where no env is named", lambda c, _: not c.has_env)
SCRIPT_ENV = Feature(
    "env.id", "an env from a script", lambda c, _: str(c.env.id).startswith((f"{LIVE_PREFIX}:", "__main__:"))
)
NO_EVALUATION = Feature("trainer.eval_episodes", "trainer.eval_episodes=0", lambda c, _: not c.trainer.eval_episodes)
BORROWED_ENVS = Feature(
    "trainer.eval_envs", "trainer.eval_envs=0", lambda c, _: c.trainer.eval_episodes and not c.trainer.eval_envs
)
EVAL_KWARGS = Feature("env.eval_kwargs", "env.eval_kwargs", lambda c, _: c.env.get("eval_kwargs"))
VIDEO = Feature("trainer.eval_video", "trainer.eval_video", lambda c, _: c.trainer.eval_video)
EARLY_STOP = Feature("trainer.stop_at_return", "an early stop", lambda c, _: c.trainer.stop_at_return is not None)
STOCHASTIC = Feature("trainer.eval_stochastic", "trainer.eval_stochastic", lambda c, _: c.trainer.eval_stochastic)
LIMITS = Feature("limits", "limits", lambda c, _: c.limits)
UNLIMITED_AGENT = Feature("agent", "{agent}", lambda c, _: not c.agent.cls.keeps_limits)

_OWN_PAST = "Put what an agent must remember into its observation."
CONFLICTS = (
    (DATA, ON_POLICY, "{agent} learns only from its own steps. Use agent=auto, iql or bc."),
    (DATA, GAME, "A data set has one player's steps."),
    (RAY, ON_POLICY, "{agent} must act with its newest weights, and Ray's actors lag. Use sampler=processes."),
    (RAY, SCRIPT_ENV, "Ray's actors must be able to import the env. Move it to a module."),
    (MEMORY, MEMORYLESS_AGENT, "Use agent=auto, ppo, bc or iql."),
    (MEMORY, GAME, "One player's recurrent state would hold what the other one saw."),
    (MEMORY, OWN_BUFFER, "It must be a subclass of ReplayBuffer with no add of its own."),
    (MEMORY, CUDA, "Recurrent updates run only on the CPU."),
    (HISTORY, ON_POLICY, "History is gathered from replay, and {agent} uses none. Use network.memory=gru."),
    (HISTORY, MEMORY, "A memory reads the earlier steps already."),
    (HISTORY, DATA, "Use network.memory=gru."),
    (HISTORY, HINDSIGHT, "Use network.memory=gru, or buffer.hindsight=null."),
    (HISTORY, GAME, "One player's history would hold what the other one saw."),
    (HISTORY, OWN_BUFFER, "It must be a subclass of ReplayBuffer with no add of its own."),
    (HISTORY, DEVICE_REPLAY, "History is gathered on the host. Use trainer.replay_on=auto."),
    (ACTION_LIMIT, OWN_NETWORK, "It would not get the previous action. Add network.memory=gru, which does."),
    (ACTION_LIMIT, OWN_BUFFER, "It must be a subclass of ReplayBuffer with no add of its own."),
    (ACTION_LIMIT, CUDA, "The previous action is gathered only on the CPU."),
    (HINDSIGHT, ON_POLICY, "Hindsight needs replay, and {agent} uses none. Use agent=auto."),
    (HINDSIGHT, NO_ENV, "Hindsight needs the env's compute_reward."),
    (HINDSIGHT, GAME, "Hindsight needs one player."),
    (HINDSIGHT, OWN_BUFFER, "It must be a subclass of ReplayBuffer with no add of its own."),
    (LIMITS, UNLIMITED_AGENT, "Use agent=auto. For a verdict alone, add the limit to rltrain eval."),
    (LIMITS, DATA, "Logs hold no info. For a verdict alone, add the limit to rltrain eval."),
    (LIMITS, GAME, "A game's info is not one player's."),
    (LIMITS, OWN_BUFFER, "It must be a subclass of ReplayBuffer with no add of its own."),
    (LIMITS, NO_EVALUATION, "The policy is fitted to its limits, and judged, on evaluation episodes."),
    (LIMITS, STOCHASTIC, "The greedy policy is delivered, so it must be judged. Use rltrain eval --stochastic later."),
    (HINDSIGHT, LIMITS, "A relabelled return may stop before the steps whose costs it is charged."),
    (DEVICE_REPLAY, LIMITS, "It must be host or auto."),
    (SOLO_AGENT, TEAM, "{agent} would let each agent act on all observations. Use agent=auto."),
    (DATA, TEAM, "A data set has one agent's steps."),
    (MEMORY, TEAM, _OWN_PAST),
    (HISTORY, TEAM, _OWN_PAST),
    (FRAME_STACK, TEAM, _OWN_PAST),
    (ACTION_LIMIT, TEAM, "Let each action be a change, within bounds of its own."),
    (HINDSIGHT, TEAM, "Hindsight needs one agent."),
    (RAY, TEAM, "Use sampler=processes."),
    (CUDA, TEAM, "A team trains only on the CPU."),
    (PRIORITY_RULE, CUDA, "On a GPU, priorities come a batch late."),
    (DEVICE_REPLAY, DATA, "It must be host or auto."),
    (DEVICE_REPLAY, HINDSIGHT, "It must be host or auto."),
    (BORROWED_ENVS, RAY, "It cannot be 0, since the training envs are in other processes."),
    (EVAL_KWARGS, BORROWED_ENVS, "It needs envs of its own. Raise trainer.eval_envs, or use rltrain eval."),
    (VIDEO, NO_ENV, "There is nothing to record."),
    (VIDEO, NO_EVALUATION, "A video is recorded at each evaluation."),
    (VIDEO, BORROWED_ENVS, "A video needs an env of its own."),
    (EARLY_STOP, NO_ENV, "There is no return to stop at."),
)
"""Each row has the feature to blame, the feature that it does not work with, and the reason."""


def conflicts_in(config: Config, spec: EnvSpec | None) -> Iterator[SettingError]:
    """With no `spec`, only those that show before the env is built."""
    for first, second, reason in CONFLICTS:
        if first.is_on(config, spec) and second.is_on(config, spec):
            yield SettingError(first.key, f"does not work with {second.name}. {reason}".format(agent=config.agent.name))


def refuse_conflicts(config: Config, spec: EnvSpec | None = None) -> None:
    for conflict in conflicts_in(config, spec):
        raise conflict


def is_composable(kind: Any) -> bool:
    """Whether a buffer class can take a memory and hindsight. An `add` of its own may store other steps than it got."""
    # These import Numba, which an evaluation does not need.
    from rltrain.replay.buffer import ReplayBuffer
    from rltrain.replay.rollout import RolloutBuffer

    is_replay = isinstance(kind, type) and issubclass(kind, ReplayBuffer) and kind.add is ReplayBuffer.add
    return is_replay or kind is RolloutBuffer
