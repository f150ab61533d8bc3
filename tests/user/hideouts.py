"""Envs that count their episodes where no attribute shows it, and ordinary envs that use the same places."""

import array
import csv
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import logging
import multiprocessing
import queue
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from os import environ
from pathlib import Path
from random import random as draw

import counters
import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Quiet(gym.Env):
    """Nothing that it shows or pays depends on what `at_end` does after each episode."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(2)

    def __init__(self, token=None):
        self.token = token

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        if self.t == 3:
            self.at_end()
        return self.t, 1.0, False, self.t == 3, {}

    def at_end(self):
        pass


def quiet(at_end, **attributes):
    """A subclass of `Quiet`. Each attribute is given as a function that builds it for an instance."""

    def build(self):
        vars(self).update({name: make() for name, make in attributes.items()})

    return type("Hiding", (Quiet,), {"at_end": at_end, "__init__": build})


LEVEL, REBOUND, DYNAMIC_1 = [0], 0, 0
COUNT, CYCLE, DICE, PYTHON_DICE = (
    itertools.count(),
    itertools.cycle("abcdefg"),
    np.random.default_rng(0),
    random.Random(0),
)
DAYS, ROWS = (0 for _ in range(99)), csv.reader(["a"] * 99)
GOALS, LOCAL, QUEUE = spaces.Discrete(9, seed=0), threading.local(), queue.Queue()


class Schedule:
    stage = 0


def rebind(self):
    global REBOUND
    REBOUND += 1


def by_globals(self):
    globals()[f"DYNAMIC_{self.t - 2}"] += 1


def by_late_import(self):
    import counters as late

    late.imported_late += 1


def by_default(self, seen=[]):  # noqa: B006
    seen.append(0)


def by_keyword_default(self, *, seen=[]):  # noqa: B006
    seen.append(0)


def by_function_attribute(self):
    by_function_attribute.calls = getattr(by_function_attribute, "calls", 0) + 1


def by_closure():
    count = 0

    def at_end(self):
        nonlocal count
        count += 1

    return at_end


@functools.lru_cache(maxsize=2)
def bounded_cache():
    return []


@functools.cache
def unbounded_cache(key):
    return []


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def innermost(outer):
    while outer and isinstance(outer[0], list):
        outer = outer[0]
    return outer


def ring():
    nodes = [{"name": name} for name in range(9)]
    for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        node["next"] = following
    return nodes[0]


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class SaysNothingLasts(Quiet):
    episodes = 0

    def at_end(self):
        self.episodes += 1

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class BuiltDifferently(SaysNothingLasts):
    def __init__(self):
        self.wear = time.time_ns()

    def at_end(self):
        pass


class Leveller(Quiet):
    def at_end(self):
        LEVEL[0] += 1


class SavedLeveller(Leveller):
    def state_dict(self):
        return {"level": LEVEL[0]}

    def load_state_dict(self, state):
        LEVEL[0] = state["level"]


class LevelledByEvaluation(Quiet):
    def __init__(self, is_evaluation=False):
        self.is_evaluation = is_evaluation

    def at_end(self):
        LEVEL[0] += self.is_evaluation


def levelled(env):
    return gym.wrappers.TransformReward(env, lambda reward: LEVEL.append(0) or reward)


def bump(holder, key):
    holder[key] += 1


def attribute(make, change):
    return "Hiding.held", quiet(lambda self: change(self.held), held=make)


# For each place, the name under which it is reported, and the env.
HIDING = {
    "global list": ("hideouts.LEVEL", Leveller),
    "global number": ("hideouts.REBOUND", quiet(rebind)),
    "globals()": ("hideouts.DYNAMIC_1", quiet(by_globals)),
    "another module's function": ("counters.level", quiet(lambda self: counters.advance())),
    "import in a method": ("counters.imported_late", quiet(by_late_import)),
    "computed name": ("counters.computed_1", quiet(lambda self: bump(vars(counters), f"computed_{self.t - 2}"))),
    "another class": ("Schedule.stage", quiet(lambda self: setattr(Schedule, "stage", Schedule.stage + 1))),
    "default": ("Hiding.at_end", quiet(by_default)),
    "keyword default": ("Hiding.at_end", quiet(by_keyword_default)),
    "function attribute": ("Hiding.at_end", quiet(by_function_attribute)),
    "closure": ("Hiding.at_end", quiet(by_closure())),
    "lru_cache": ("hideouts.bounded_cache", quiet(lambda self: bounded_cache().append(0))),
    "cache": ("hideouts.unbounded_cache", quiet(lambda self: unbounded_cache("key").append(0))),
    "count": ("hideouts.COUNT", quiet(lambda self: next(COUNT))),
    "cycle": ("hideouts.CYCLE", quiet(lambda self: next(CYCLE))),
    "generator": ("hideouts.DAYS", quiet(lambda self: next(DAYS))),
    "csv reader": ("hideouts.ROWS", quiet(lambda self: next(ROWS))),
    "numpy generator": ("hideouts.DICE", quiet(lambda self: DICE.random())),
    "python generator": ("hideouts.PYTHON_DICE", quiet(lambda self: PYTHON_DICE.random())),
    "space": ("hideouts.GOALS", quiet(lambda self: GOALS.sample())),
    "thread local": ("hideouts.LOCAL", quiet(lambda self: setattr(LOCAL, "n", getattr(LOCAL, "n", 0) + 1))),
    "queue": ("hideouts.QUEUE", quiet(lambda self: QUEUE.put(0))),
    "wrapper's function": ("hideouts.LEVEL", lambda: levelled(gym.make("CartPole-v1"))),
    "beside a state_dict": ("SaysNothingLasts.episodes", SaysNothingLasts),
    "built differently": ("BuiltDifferently.wear", BuiltDifferently),
    "large array": attribute(lambda: np.zeros(300_000), lambda held: bump(held, 1)),
    "long list": attribute(lambda: [0] * 30_000, lambda held: bump(held, 1)),
    "deep list": attribute(lambda: nested(3000), lambda held: innermost(held).append(0)),
    "set": attribute(set, lambda held: held.add(object())),
    "slots": attribute(Slotted, lambda held: setattr(held, "count", held.count + 1)),
    "array module": attribute(lambda: array.array("i", [0]), lambda held: bump(held, 0)),
    "shared value": attribute(lambda: multiprocessing.Array("i", 1), lambda held: bump(held, 0)),
    "place in a ring": attribute(lambda: [ring()], lambda held: held.append(held.pop()["next"])),
    "date": attribute(lambda: [datetime.date.min], lambda held: held.append(held.pop() + datetime.timedelta(1))),
    "file position": attribute(lambda: io.FileIO(__file__), lambda held: held.read(1)),
}

log = logging.getLogger(__name__)
STARTED, UNUSED = time.time_ns(), []
NAMES, PATTERN, PRICES, LOCK = {"north", "south", "east", "west"}, re.compile("a+"), np.arange(9.0), threading.Lock()
_TABLE = None


class Side(enum.Flag):
    LEFT, RIGHT = 1, 2


@functools.cache
def load_once(name):
    return {"name": name, "rows": [(row, float(row)) for row in range(9)], "counts": Counter(name)}


def load_lazily():
    global _TABLE
    if _TABLE is None:
        _TABLE = defaultdict(list, a=[1])
    return _TABLE


class Ordinary(Quiet):
    """Uses constants, tables, a lock, logs and the global generators, and keeps nothing between episodes."""

    metadata = {"render_modes": []}  # noqa: RUF012

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.path, self.log, self.out = Path(self.folder.name), log, sys.stdout
        self.file = (self.path / "log.txt").open("w")
        self.on_step, self.inner = self.at_end, gym.make("CartPole-v1").unwrapped
        self.days = (day for day in range(9))

    @functools.cached_property
    def size(self):
        return len(NAMES)

    @classmethod
    def tables(cls):
        return load_once("prices"), load_lazily()

    def reset(self, *, seed=None, options=None):
        with LOCK:
            self.inner.reset(seed=seed)
        self.UNUSED, self.STARTED = self.tables(), self.size + self.action_space.sample()
        self.order = iter(sorted(NAMES))
        return super().reset(seed=seed)

    def at_end(self):
        log.debug("%s %s %s", Side.LEFT | Side.RIGHT, PATTERN.match("a"), environ.get("HOME"))
        print(time.time(), PRICES[0], draw, np.random.rand, file=self.file)

    def close(self):
        self.file.close()
        self.folder.cleanup()
