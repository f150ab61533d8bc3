"""Every pair of features is either refused by name, or accepted."""

import functools
import itertools
from pathlib import Path

import pytest
from gymnasium import spaces
from support import composed

from rltrain import Encoder, ReplayBuffer
from rltrain.config import conflicts
from rltrain.config.parsing import parse
from rltrain.config.resolving import resolve
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.team import team_spec
from rltrain.utils.errors import SettingError

AGENTS = {"ON_POLICY": "ppo", "MEMORYLESS_AGENT": "dqn", "UNLIMITED_AGENT": "dqn", "SOLO_AGENT": "dqn"}
RAY = {"address": "unused", "cpus_per_actor": 1, "weights_every_updates": 1, "rounds_ahead": 1, "exploration_spread": 0}
SETTINGS = {
    "ON_POLICY": {},
    "MEMORYLESS_AGENT": {},
    "UNLIMITED_AGENT": {},
    "LIMITS": {"limits.cost": {"per_step": 1}},
    "SOLO_AGENT": {},
    "GAME": {},
    "TEAM": {},
    "FRAME_STACK": {"env.frame_stack": 2},
    "MEMORY": {"network.memory": "gru"},
    "HISTORY": {"network.history": 2},
    "ACTION_LIMIT": {"env.max_action_change": 0.5},
    "OWN_NETWORK": {"network._target_": f"{__name__}.OwnNetwork"},
    "DATA": {"data.source": "logs.npz"},
    "HINDSIGHT": {"buffer.hindsight": 0.5},
    "PRIORITY_RULE": {"buffer.priority": {"_target_": f"{__name__}.by_error"}},
    "OWN_BUFFER": {"buffer._target_": f"{__name__}.OwnAdd"},
    "CUDA": {"device": "cuda"},
    "DEVICE_REPLAY": {"trainer.replay_on": "device"},
    "RAY": {"sampler.mode": "ray"} | {f"sampler.{name}": value for name, value in RAY.items()},
    "NO_ENV": {"env.id": None, "trainer.total_steps": 0},
    "SCRIPT_ENV": {"env.id": "__main__:Plant"},
    "NO_EVALUATION": {"trainer.eval_episodes": 0},
    "BORROWED_ENVS": {"trainer.eval_envs": 0},
    "EVAL_KWARGS": {"env.eval_kwargs": {"noise": 0}},
    "STOCHASTIC": {"trainer.eval_stochastic": True},
    "VIDEO": {"trainer.eval_video": True},
    "EARLY_STOP": {"trainer.stop_at_return": 0},
}
IMPLIES = {"NO_ENV": "DATA", "DEVICE_REPLAY": "CUDA", "UNLIMITED_AGENT": "MEMORYLESS_AGENT"}
ALTERNATIVES = {
    "ON_POLICY": "MEMORYLESS_AGENT OWN_BUFFER PRIORITY_RULE",
    "NO_ENV": "SCRIPT_ENV GAME",
    "TEAM": "GAME",
    "SOLO_AGENT": "UNLIMITED_AGENT ON_POLICY MEMORYLESS_AGENT",
    "NO_EVALUATION": "BORROWED_ENVS",
    "OWN_NETWORK": "MEMORY HISTORY",
    "UNLIMITED_AGENT": "ON_POLICY MEMORYLESS_AGENT",
}
"""These fill the same slot, so that no config has both."""
REFUSED = {
    "SOLO_AGENT": "MEMORY LIMITS",
    "TEAM": "SOLO_AGENT UNLIMITED_AGENT ON_POLICY MEMORYLESS_AGENT DATA MEMORY HISTORY FRAME_STACK ACTION_LIMIT HINDSIGHT RAY CUDA",
    "DATA": "ON_POLICY GAME DEVICE_REPLAY",
    "RAY": "ON_POLICY SCRIPT_ENV BORROWED_ENVS",
    "MEMORY": "MEMORYLESS_AGENT GAME OWN_BUFFER CUDA",
    "HISTORY": "ON_POLICY MEMORY DATA HINDSIGHT GAME OWN_BUFFER DEVICE_REPLAY",
    "HINDSIGHT": "ON_POLICY NO_ENV GAME OWN_BUFFER DEVICE_REPLAY",
    "ACTION_LIMIT": "OWN_NETWORK OWN_BUFFER CUDA",
    "LIMITS": "ON_POLICY MEMORYLESS_AGENT UNLIMITED_AGENT DATA GAME OWN_BUFFER NO_EVALUATION STOCHASTIC HINDSIGHT DEVICE_REPLAY",
    "PRIORITY_RULE": "CUDA",
    "VIDEO": "NO_ENV NO_EVALUATION BORROWED_ENVS",
    "EVAL_KWARGS": "BORROWED_ENVS",
    "EARLY_STOP": "NO_ENV",
}


class OwnAdd(ReplayBuffer):
    def add(self, *arguments, **named):
        super().add(*arguments, **named)


class OwnNetwork(Encoder):
    pass


def by_error(batch, td_errors):
    return td_errors.abs()


def pairs_in(table):
    return {frozenset((first, second)) for first, others in table.items() for second in others.split()}


@functools.cache
def base_config(agent):
    return composed(f"agent={agent}", "env=gym", "env.id=CartPole-v1")


def resolved_with(names):
    requested = base_config(next((AGENTS[name] for name in names if name in AGENTS), "auto"))
    raw = requested.updated({key: value for name in names for key, value in SETTINGS[name].items()}).to_dict()
    spec = EnvSpec(spaces.Box(0, 1, (3,)), spaces.Discrete(2), 2 if "GAME" in names else 1)
    spec = team_spec({"pump": spec}) if "TEAM" in names else spec
    return resolve(parse(raw, ["agent"]), spec), spec


def test_every_pair_of_features_is_accepted_or_refused_by_name():
    Path("logs.npz").touch()
    features = {name: value for name, value in vars(conflicts).items() if isinstance(value, conflicts.Feature)}
    assert features.keys() == SETTINGS.keys()
    for pair in set(map(frozenset, itertools.combinations(SETTINGS, 2))) - pairs_in(ALTERNATIVES):
        names = pair | {IMPLIES[name] for name in pair & IMPLIES.keys()}
        if any(refused <= names for refused in pairs_in(REFUSED)):
            with pytest.raises(SettingError, match="does not work with") as refusal:
                resolved_with(names)
                pytest.fail(f"{names} was accepted")
            assert refusal.value.key in {features[name].key for name in names}
        else:
            config, spec = resolved_with(names)
            assert all(features[name].is_on(config, spec) for name in names), names
