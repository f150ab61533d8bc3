"""Hindsight calls a live env's goal functions, and must leave that env as it was."""

import functools
import itertools
import queue
import random
import threading
from collections import Counter, deque

import counters
import gymnasium as gym
import hideouts
import numpy as np
import pytest
import torch
from goals import Line

from rltrain.envs.goals import GoalFunctions
from rltrain.envs.hosted import layers_of, reachable_state
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import globals_digest

CALLS = []
ACHIEVED, DESIRED = np.arange(16.0)[:, None] % 2, np.zeros((16, 1))


class Task:
    count = 0

    def advance(self):
        self.count += 1


class Meddler(Line):
    calls = 0

    def __init__(self, effect):
        super().__init__()
        self.effect, self.lock, self.task, self.slotted = effect, threading.Lock(), Task(), hideouts.Slotted()
        self.small, self.large, self.tensor = np.zeros(3), np.zeros(10**5), torch.zeros(2)
        self.log = {"recent": deque([1, 2], maxlen=2), "seen": set(), "counts": Counter("ab")}
        self.goals, self.days, self.queue = itertools.cycle([1, 2, 3]), (day for day in range(99)), queue.Queue()
        self.window = self.large[1:]
        self.closure = lambda: setattr(self, "place", 7)

    def compute_reward(self, achieved_goal, desired_goal, info):
        with self.lock:
            self.effect(self)
        return super().compute_reward(achieved_goal, desired_goal, info)


def arrive(env):
    env.place, env.is_new = 5, True


def count_in_class(env):
    type(env).calls += 1


EFFECTS = {
    "attributes": arrive,
    "class": count_in_class,
    "computed name": lambda env: setattr(env, f"hit_{env.t}", 1),
    "own generator": lambda env: env.np_random.random(),
    "space": lambda env: env.action_space.sample(),
    "global generators": lambda env: (np.random.rand(), random.random(), torch.rand(1)),
    "helper object": lambda env: env.task.advance(),
    "slots": lambda env: setattr(env.slotted, "count", 1),
    "containers": lambda env: (env.log["recent"].append(0), env.log["seen"].add(0), env.log["counts"].update("a")),
    "small array": lambda env: env.small.fill(1),
    "large array": lambda env: env.large.fill(1),
    "large view": lambda env: env.window.fill(env.large[0] + 1),
    "tensor": lambda env: env.tensor.add_(1),
    "iterator": lambda env: next(env.goals),
    "queue": lambda env: env.queue.put(0),
    "closure over the env": lambda env: env.closure(),
    "closure": hideouts.by_closure(),
    "default": hideouts.by_default,
    "partial": functools.partial(hideouts.by_function_attribute),
    "global": lambda env: CALLS.append(0),
    "another module": lambda env: counters.advance(),
}


def state_of(layers):
    return reachable_state({0: layers}), globals_digest(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_is_undone(effect):
    env = gym.wrappers.TimeLimit(Meddler(EFFECTS[effect]), 9)
    env.reset(seed=0)
    before, functions = state_of(layers_of(env)), GoalFunctions(lambda: layers_of(env))
    for _ in range(2):
        assert functions(ACHIEVED, DESIRED)[0].tolist() == [0, -1] * 8
        assert state_of(layers_of(env)) == before
    env.unwrapped.compute_reward(ACHIEVED[0], DESIRED[0], {})
    assert state_of(layers_of(env)) != before


def test_a_generator_that_cannot_be_wound_back_is_named_and_left_alone():
    env = Meddler(lambda env: next(env.days))
    with pytest.raises(SettingError, match="it advances days"):
        GoalFunctions(lambda: [env])(ACHIEVED, DESIRED)
    assert next(env.days) == 0


def test_the_functions_see_the_env_as_it_is_now():
    class Tightening:
        radius = 2.0

        def compute_reward(self, achieved, desired, info):
            return -1.0 * (np.abs(achieved - desired).max(axis=-1) > self.radius)

    functions = GoalFunctions(lambda env=Tightening(): [env])  # noqa: B008
    assert functions(ACHIEVED, DESIRED)[0].min() == 0
    Tightening.radius = 0.5
    assert functions(ACHIEVED, DESIRED)[0].min() == -1


@pytest.mark.parametrize(
    "sampler", ["sampler.num_envs=1 trainer.eval_envs=0", "sampler=processes sampler.num_workers=1"]
)
def test_training_is_the_same_with_and_without_side_effects(train, sampler):
    few_updates = "trainer.compile=eager trainer.updates_per_step=0.1"
    clean, meddling = (
        train(f"agent=auto env.id=goals:{name} trainer.eval_episodes=0 trainer.total_steps=120", few_updates, sampler)
        for name in ("Line", "Restless")
    )
    assert "Hindsight is on" in meddling.out and "Hindsight is off" not in meddling.err
    assert meddling.weights == clean.weights
