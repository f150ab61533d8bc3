"""Goal envs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def ends_at(stops, goal):
    return goal % 2 == 0 if stops == "even" else stops


class Line(gym.Env):
    """A walk on whole numbers. It falls off at -3, which ends the episode whatever the goal.

    The observation has the episode's seed and the step, which name any state.
    """

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        observation=spaces.Box(0, np.inf, (2,), np.float64),
        achieved_goal=spaces.Box(-20, 20, (1,)),
        desired_goal=spaces.Box(-20, 20, (1,)),
    )

    def __init__(self, stops=True, says_so=False, bonus=0):
        self.stops, self.bonus = stops, bonus
        if says_so:
            self.compute_terminated = lambda achieved, desired, info: (
                achieved[0] == desired[0] and ends_at(stops, desired[0])
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.t, self.place, self.goal = seed, 0, 0, self.np_random.choice([-2, 1, 2, 9])
        return self.observe(), {}

    def observe(self):
        goals = {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}
        return {"observation": np.float64([self.seed, self.t]), **goals}

    def compute_reward(self, achieved_goal, desired_goal, info):
        """For one goal alone. Given a batch, it answers with one number and no complaint."""
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.5)

    def step(self, action):
        self.t, self.place = self.t + 1, self.place + action
        is_there = self.place == self.goal
        terminated = bool(self.place == -3 or (is_there and ends_at(self.stops, self.goal)))
        return self.observe(), is_there - 1.0 + self.bonus, terminated, self.t == 9, {"is_success": is_there}


class Restless(Line):
    """Moves its goal whenever `compute_reward` finds it reached. Its own `step` never calls that."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        reward = super().compute_reward(achieved_goal, desired_goal, info)
        if reward == 0:
            self.goal = self.np_random.choice([-2, 1, 2, 9])
        return reward


class Tolled(Line):
    """Its reward reads a toll from `info`, which depends on the step and is absent from the first two.

    As in highway-env's parking-v0, falling off costs 5 more than `compute_reward` says.
    """

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info.get("costs", {}).get("toll", 0)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        info |= {"costs": {"toll": toll_at(self.t)}} if self.t > 2 else {}
        return observation, reward - toll_at(self.t) - 5 * (self.place == -3), terminated, truncated, info


def toll_at(t):
    return t / 64 if t > 2 else 0


class Grid(gym.Env):
    """The goal is one of the cells five steps away, and an episode has seven steps, so random play rarely gets there.

    With a `cue`, a sign that only the first observation shows says whether the controls are reversed. With a `toll`,
    each direction has a second action that costs this much, which `compute_reward` reads in `info`.
    """

    observation_space = spaces.Dict(
        observation=spaces.Box(-1, 1, (1,)), achieved_goal=spaces.Box(-7, 7, (2,)), desired_goal=spaces.Box(-7, 7, (2,))
    )

    def __init__(self, cue=False, toll=0.0):
        self.cue, self.toll, self.action_space = cue, toll, spaces.Discrete(8 if toll else 4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place, self.sign = 0, np.zeros(2), self.np_random.choice([-1, 1]) if self.cue else 1
        self.goal = self.np_random.permutation([2, 3]) * self.np_random.choice([-1, 1], 2)
        return self.observe(), {}

    def observe(self):
        goals = {"achieved_goal": np.float32(self.place), "desired_goal": np.float32(self.goal)}
        return {"observation": np.float32([self.sign * (self.t == 0)]), **goals}

    def compute_reward(self, achieved_goal, desired_goal, info):
        toll = self.toll and self.toll * np.reshape([own["paid"] for own in np.ravel(info)], np.shape(info))
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1) - toll

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def step(self, action):
        self.place[action % 2] += self.sign * (1 if action % 4 < 2 else -1)
        self.t += 1
        info = {"paid": bool(action >= 4), "is_success": (self.place == self.goal).all()}
        return self.observe(), self.compute_reward(self.place, self.goal, info), info["is_success"], self.t == 7, info
