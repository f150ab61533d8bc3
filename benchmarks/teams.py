"""`auto` on PettingZoo's parallel envs: its scores, and what an update costs with 3 and with 30 agents.

Usage: teams.py school|depot|spread|cost [--seeds 50,51,52] [--steps N]
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import torch
from common import on_one_core, processor_seconds, train
from envs import teams
from gymnasium import spaces
from hydra import compose, initialize_config_module

from rltrain import load_policy
from rltrain.backends.executor import Executor
from rltrain.config.composed import plain_config
from rltrain.config.parsing import parse
from rltrain.config.resolving import resolve
from rltrain.run.model import new_model
from rltrain.specs.batch import BatchLayout, aligned_zeros, fields_of
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.team import team_spec
from rltrain.training.updater import Updater
from rltrain.utils.trees import leaves

EPISODES = 500


def mean_return(env, act):
    total = 0.0
    for seed in range(1000, 1000 + EPISODES):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            observations, rewards, *_ = env.step(act({agent: observations[agent] for agent in env.agents}))
            total += sum(rewards.values())
    return total / EPISODES


def scores(name, steps, seeds, env):
    for seed in seeds:
        settings = (
            f"env.id=benchmarks.envs.teams:{name} trainer.total_steps={steps} seed={seed} trainer.eval_episodes=0"
        )
        with tempfile.TemporaryDirectory() as folder:
            _, seconds = processor_seconds(train, *settings.split(), "logger=none", folder=folder)
            score = mean_return(env, load_policy(folder).start())
        print(f"seed {seed}: {score:.2f}, in {seconds:.0f} processor seconds", flush=True)
        yield score


def school(seeds, steps):
    rule = mean_return(teams.School(), teams.school_rule)
    score = statistics.median(scores("School", steps or 40_000, seeds, teams.School()))
    print(f"median {score:.2f}; rule {rule:.2f}, which is {rule / score:.1%} of that cost")


def depot(seeds, steps):
    idle, rule = (mean_return(teams.Depot(), act) for act in (teams.idle_depot, teams.depot_rule))
    score = statistics.median(scores("Depot", steps or 40_000, seeds, teams.Depot()))
    print(
        f"median {score:.1f}; rule {rule:.1f}; idle {idle:.1f}; {(score - idle) / (rule - idle):.1%} of the rule's gain"
    )


def spread(seeds, steps):
    """It trains on the quick copy, and is scored on mpe2's own env."""
    from mpe2.simple_spread_v4 import parallel_env

    real, copy, random = parallel_env(), teams.Spread(), np.random.default_rng(0)
    for seed in range(20):
        real.reset(seed=seed), copy.reset(seed=seed)
        while real.agents:
            actions = {agent: int(random.integers(5)) for agent in real.agents}
            for theirs, ours in zip(real.step(actions)[:4], copy.step(actions)[:4], strict=True):
                assert all(np.allclose(theirs[agent], ours[agent], rtol=0, atol=1e-6) for agent in actions)
    print(f"median {statistics.median(scores('Spread', steps or 500_000, seeds, real)) / 3:.2f} for each agent")


def cost(*_):
    """The compiled update, for agents with the spaces of `simple_spread`."""
    # A large update would otherwise get a helper thread, whose waiting counts as processor time.
    on_one_core()
    torch.set_num_threads(1)
    with initialize_config_module("rltrain.conf", version_base="1.3"):
        requested = parse(plain_config(compose("config", ["agent=auto", "env=gym", "env.id=unused"])))
    for agents in (3, 30):
        spec = team_spec({str(at): EnvSpec(spaces.Box(-1, 1, (18,)), spaces.Discrete(5)) for at in range(agents)})
        config = resolve(requested, spec)
        layout = BatchLayout(spec.observation_space, spec.agent_action_space)
        batch = layout.allocate(config.trainer.batch_size, spec.mask_size, aligned_zeros)
        updater = Updater(
            new_model(config, spec, True, "cpu", None), batch, Executor("compiled"), np.random.default_rng(0)
        )
        updater.bind()
        for tensor in leaves(fields_of(batch)):
            tensor.uniform_() if tensor.is_floating_point() else tensor.fill_(1)
        seconds = []
        for update in range(200):
            started = time.process_time()
            updater.update(0.5, update)
            seconds.append(time.process_time() - started)
        print(f"{agents} agents: {1000 * statistics.median(seconds):.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["school", "depot", "spread", "cost"])
    parser.add_argument("--seeds", default="50,51,52")
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    globals()[arguments.task]([int(seed) for seed in arguments.seeds.split(",")], arguments.steps)


if __name__ == "__main__":
    main()
