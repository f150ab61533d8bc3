"""Games as a user would write them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from rltrain import BatchEngine


class Script(BatchEngine):
    """Plays out `movers` whatever the actions are. The last mover gets -1, or the game times out."""

    observation_space = spaces.Discrete(9)
    action_space = spaces.Discrete(2)
    seats = 2

    def __init__(self, num_envs, movers=(0, 0, 1), times_out=False, layout=0, fault_every=0, ignores=None):
        self.movers, self.times_out, self.layout = np.array([*movers, -1]), times_out, layout
        self.fault_every, self.ignores, self.steps = fault_every, ignores, 0

    def reset(self, rows, seeds, out):
        out.obs[rows], out.actor[rows] = 0, self.movers[0]

    def step(self, actions, out):
        out.obs[:] += 1
        out.decision_id[:] += actions != self.ignores
        out.actor[:] = self.movers[out.obs]
        (out.truncated if self.times_out else out.terminated)[:] = out.actor == -1
        out.rewards[:] = -1.0 * out.terminated
        self.steps += 1
        if self.fault_every and self.steps % self.fault_every == 0:
            out.engine_status[0], out.rewards[0], out.truncated[0] = 4, 99, True


class Nim(AECEnv):
    """Take one or two of seven stones; the last one wins. Its mask is in `infos`."""

    metadata = {}  # noqa: RUF012

    def __init__(self, players=2, shared_reward=False, uneven=False):
        self.possible_agents, self.shared_reward, self.uneven = list("abc"[:players]), shared_reward, uneven

    def observation_space(self, agent):
        return spaces.Discrete(8 + (self.uneven and agent == "a"))

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.stones, self.agent_selection = self.possible_agents, 7, "a"
        self.rewards, self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(3))

    @property
    def infos(self):
        return {agent: {"action_mask": np.int8([1, self.stones > 1])} for agent in "ab"}

    def observe(self, agent):
        return self.stones

    def step(self, action):
        assert 1 <= action <= min(2, self.stones)
        self.stones -= action
        mover, self.agent_selection = self.agent_selection, "ab"[self.agent_selection == "a"]
        if not self.stones:
            self.rewards = {mover: 1, self.agent_selection: 1 if self.shared_reward else -1}
            self.terminations = dict.fromkeys("ab", True)


class NimWithMethod(Nim):
    infos = property(lambda self: {})

    def action_masks(self):
        return [1, self.stones > 1]


class PaidAtTheLimit(Script):
    def step(self, actions, out):
        super().step(actions, out)
        out.rewards[:] = out.truncated


class Careless(Script):
    def __init__(self, num_envs, field, value):
        super().__init__(num_envs)
        self.field, self.value = field, value

    def step(self, actions, out):
        super().step(actions, out)
        getattr(out, self.field)[:] = self.value


class AtOnce(ParallelEnv):
    pass
