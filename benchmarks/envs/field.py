"""Adapters for envs that other people wrote, with the controllers that they are compared with.

`make field-setup` installs their packages in a folder of their own, since some would downgrade Gymnasium.
`$FIELD_PACKAGES` names another such folder.
"""

import functools
import importlib.resources
import json
import os
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

# Last on the path, so that the project's own versions of any shared packages win.
sys.path.append(os.environ.get("FIELD_PACKAGES") or str(Path(__file__).parents[2] / ".venv/field/site-packages"))
os.environ.setdefault("MUJOCO_GL", "disable")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")


@functools.cache
def _simulator(name):
    """A target-gym plant with its authors' benchmark parameters, compiled once for each process."""
    import jax
    from target_gym.registry import REGISTRY

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    entry = REGISTRY[name]
    model, parameters = entry.make_env(), entry.make_test_params()

    @jax.jit
    def start(seed):
        key = jax.random.PRNGKey(seed)
        observation, state = model.reset_env(key, parameters)
        return (key, state), observation

    @jax.jit
    def advance(carried, action):
        # The package's own rollouts also keep one key for the whole episode.
        key, state = carried
        observation, state, reward, terminated, _ = model.step_env(key, state, action, parameters)
        # Fetching one array from JAX is quicker than fetching three.
        return (key, state), jax.numpy.hstack([reward, terminated, observation.ravel()], dtype="float32")

    actions, length = model.action_space(parameters), int(parameters.max_steps_in_episode)
    return SimpleNamespace(start=start, advance=advance, actions=actions, length=length, make_pid=entry.make_pid)


class Plant(gym.Env):
    """The target-gym plant of this name. The package's own wrapper is slower, and repeats itself when unseeded."""

    def __init__(self, name):
        self.name, simulator = name, _simulator(name)
        actions = simulator.actions
        shape = tuple(actions.shape) or (1,)
        self.action_space = gym.spaces.Box(*(np.full(shape, side, np.float32) for side in (actions.low, actions.high)))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, simulator.start(0)[1].shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed % 2**31
        (self.carried, observation), self.steps = _simulator(self.name).start(seed), 0
        return np.array(observation, np.float32), {}

    def step(self, action):
        simulator = _simulator(self.name)
        self.carried, packed = simulator.advance(self.carried, np.asarray(action, np.float32))
        packed, self.steps = np.array(packed), self.steps + 1
        return packed[2:], float(packed[0]), bool(packed[1]), self.steps >= simulator.length, {}


def tuned_pid(plant):
    """For one episode: the PID controller that the plant's authors tuned."""
    pid = _simulator(plant.name).make_pid()
    if hasattr(pid, "reset"):
        pid.reset()
    control = pid if callable(pid) else pid.step
    return lambda observation, _: np.reshape(control(observation), plant.action_space.shape)


def mpc_lead(name):
    """How much more than their PID the authors' MPC scores, by their own records. It sees the plant's whole state."""
    records = json.loads(importlib.resources.files("target_gym").joinpath("data/baseline_returns.json").read_text())
    return statistics.fmean(records[name]["mpc_returns"]) - statistics.fmean(records[name]["pid_returns"])


def greenhouse():
    return gym.make("lettuce_greenhouse_gym:LettuceGreenhouse-v0")


def supply_chain(name):
    """`Serial` or `MultiEchelon`."""
    return gym.make(f"gym_invmgmt:GymInvMgmt/{name}-v0")


def base_stock(env):
    """Each node of a supply chain orders up to the newsvendor's level for its lead time, in equal parts from its suppliers.

    It reads stocks, orders in transit and the backlog, all of which the observation holds too.
    """
    chain = env.unwrapped
    network, graph = chain.network, chain.graph
    ((retailer, market),) = network.retail_links
    sales = graph.edges[retailer, market]

    @functools.cache
    def mean_demand(node):
        if node == retailer:
            return sales["dist_param"]["mu"]
        return sum(mean_demand(buyer) / graph.in_degree(buyer) for buyer in graph.successors(node))

    def act(*_):
        orders, now = np.zeros(len(network.reorder_links)), chain.period
        for node in network.main_nodes:
            links = [network.reorder_map[link] for link in graph.in_edges(node)]
            # Only the retailer can sell goods in the period in which they arrive.
            periods = max(network.lead_times[link] for link in graph.in_edges(node)) + (1 if node == retailer else 2)
            covered = periods * mean_demand(node)
            # Demand is Poisson, so its variance is its mean.
            service = sales["b"] / (sales["b"] + graph.nodes[node]["h"])
            level = statistics.NormalDist(covered, covered**0.5).inv_cdf(service)
            backlog = chain.standing_backlog[now - 1].sum() if now and node == retailer else 0
            position = chain.inventory[now, network.node_map[node]] + chain.pipeline[now, links].sum() - backlog
            orders[links] = max(level - position, 0) / len(links)
        return orders

    return act


class JobShop(gym.Env):
    """JSSEnv on one of Taillard's instances, with Gymnasium's `reset`. Its score is the negative makespan."""

    def __init__(self, instance="ta01"):
        from JSSEnv.envs import JssEnv

        self.inner = JssEnv({"instance_path": importlib.resources.files("JSSEnv.envs") / "instances" / instance})
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def observation(self, arrays):
        """JSSEnv overwrites its arrays, and their dtypes are not those of its spaces."""
        return {name: arrays[name].astype(space.dtype) for name, space in self.observation_space.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation(self.inner.reset()), {}

    def step(self, action):
        arrays, reward, is_done, *_ = self.inner.step(int(action))
        info = {"makespan": -self.final_score()} if is_done else {}
        return self.observation(arrays), float(reward), bool(is_done), False, info

    def final_score(self):
        return -float(self.inner.current_time_step)


def door_key():
    """MiniGrid's 5x5 DoorKey, seen through the agent's own 7x7 view."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


class ControlSuite(gym.Env):
    """A task of DeepMind's Control Suite, with the action repeat of 2 that published scores use."""

    def __init__(self, domain, task):
        from dm_control import suite
        from shimmy.dm_control_compatibility import DmControlCompatibilityV0

        self.inner = DmControlCompatibilityV0(suite.load(domain, task))
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.inner.reset(seed=int(self.np_random.integers(2**31)))[0], {}

    def step(self, action):
        observation, reward, *ends, _ = self.inner.step(action)
        if not any(ends):
            observation, second, *ends, _ = self.inner.step(action)
            reward += second
        return observation, float(reward), *ends, {}
