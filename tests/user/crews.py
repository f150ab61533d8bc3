"""Teams, as PettingZoo's parallel envs."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Crew(ParallelEnv):
    """Two like pumps, of which one leaves; a masked gate that joins late; and a crane with both kinds of action.

    `fault` breaks the API at the step `fault_at`.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, fault=None, terminates=False, fault_at=2, last_reading=0):
        self.fault_at, self.last_reading = fault_at, last_reading
        self.fault, self.terminates, self.possible_agents = fault, terminates, ["pump 0", "gate", 7, "crane"]

    def observation_space(self, agent):
        readings = spaces.Box(-np.inf, np.inf, (2,))
        if agent == "crane":
            return spaces.Dict(observation=readings, action_mask=spaces.MultiBinary(2))
        return spaces.Discrete(4, start=1) if agent == "gate" else readings

    def action_space(self, agent):
        if agent == "crane":
            return spaces.Dict(hook=spaces.Discrete(2), speed=spaces.Box(-3, 3, (2,)))
        return spaces.Discrete(3, start=1) if agent == "gate" else spaces.Box(0, 50, (1,))

    def reset(self, seed=None, options=None):
        self.random, self.agents, self.t = np.random.default_rng(seed), ["pump 0", 7, "crane"], 0
        return self._observe(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert actions.get("gate") != self.forbidden
        self.t += 1
        rewards = {agent: float(np.sum(a["speed"] if agent == "crane" else a)) for agent, a in actions.items()}
        observations, infos = self._observe(shown := self.agents + ["gate"] * (self.t == 2))
        ended = {agent: self.t == (3 if agent == 7 else 6) for agent in shown}
        terminations = {agent: ended[agent] and (self.terminates or agent in (7, "crane")) for agent in shown}
        result = observations, rewards, terminations, ended, infos
        self.agents = [agent for agent in shown if not ended[agent]]
        if self.t == 3:
            # The final reading of the pump that leaves, on which it never acts.
            observations[7] = np.full(2, self.last_reading, np.float32)
        if self.fault and self.t == self.fault_at:
            self.fault(self, *result)
        return result

    def _observe(self, agents):
        observations = {agent: self.random.normal(300, 2, 2).astype(np.float32) for agent in agents}
        observations["crane"] = {"observation": observations["crane"], "action_mask": np.ones(2, np.int8)}
        infos, self.forbidden = (
            {agent: {"heat": 2.0, "is_success": agent == "crane"} for agent in agents},
            1 + self.t % 3,
        )
        if "gate" in agents:
            observations["gate"] = int(self.random.integers(1, 5))
            infos["gate"]["action_mask"] = (np.arange(1, 4) != self.forbidden).astype(np.int8)
        return observations, infos


def crew_rule(observations, mask):
    assert mask.keys() == observations.keys() & {"gate", "crane"} and "action_mask" in observations["crane"]
    actions = {"pump 0": np.float32([10]), 7: np.float32([20]), "crane": {"hook": 0, "speed": np.float32([1, 2])}}
    actions |= {"gate": 1 + int(mask["gate"].argmax())} if "gate" in mask else {}
    return {agent: actions[agent] for agent in observations}


class Twins(ParallelEnv):
    """They see the same thing, and are paid only for different actions. Rivals' rewards cancel."""

    metadata = {}  # noqa: RUF012

    def __init__(self, are_rivals=False, is_continuous=False):
        self.are_rivals, self.is_continuous, self.possible_agents = are_rivals, is_continuous, ["left", "right"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Box(0, 1, ()) if self.is_continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        pay, ended = abs(float(actions["left"] - actions["right"])), dict.fromkeys(self.agents, True)
        rewards = {"left": pay, "right": -pay if self.are_rivals else pay}
        return dict.fromkeys(self.agents, 0), rewards, ended, dict.fromkeys(self.agents, False), {}


class Knockout(Twins):
    """The loser pays 1 and leaves. A step later the winner gets the prize, so the rewards of no step cancel."""

    def __init__(self, prize=1.0):
        super().__init__()
        self.prize = prize

    def step(self, actions):
        leaving = self.agents.pop(actions["left"] if len(actions) == 2 else 0)
        rewards = dict.fromkeys(actions, 0.0) | {leaving: -1.0 if self.agents else self.prize}
        ended = {agent: agent == leaving for agent in actions}
        return dict.fromkeys(actions, 0), rewards, ended, dict.fromkeys(actions, False), {}
