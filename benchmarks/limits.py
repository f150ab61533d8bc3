"""`auto` under limits: each seed's verdict, and its policy's return and costs on episodes that the run never saw.

python -m benchmarks.limits orders furnace pumps --seeds 50,51,52,53,54
python -m benchmarks.limits orders --no-limits
python -m benchmarks.limits halfcheetah --seeds 50
"""

import argparse
import tempfile

import numpy as np

from benchmarks.common import processor_seconds, train
from benchmarks.envs import limited
from rltrain import load_policy

# Each task's env, steps, limits, reference return, and the number of episodes that its policy is scored on.
TASKS = {
    "orders": ("Orders", 20_000, {"energy.per_episode": 1500}, limited.Orders.OPTIMUM, 1000),
    "furnace": ("Furnace", 20_000, {"too_hot.per_step": 0.02}, limited.Furnace.OPTIMUM, 1000),
    "pumps": ("Pumps", 10_000, {"power.per_step": 6000, "wear.per_episode": 0.01}, limited.Pumps.OPTIMUM, 1000),
    # The reference is OmniSafe's SAC-Lagrangian after a million steps.
    "halfcheetah": ("limited_halfcheetah", 200_000, {"cost.per_episode": 25}, 2834, 30),
}


def play(policy, make_env, episodes, limits):
    """The mean return, and each limit's value. All episodes of these tasks have the same length."""
    envs = [make_env() for _ in range(episodes)]
    observations = [env.reset(seed=10**6 + number)[0] for number, env in enumerate(envs)]
    actors = [policy.start() for _ in envs] if policy._model.memory_size else None
    rows, has_ended = [], False
    while not has_ended:
        actions = (
            [act(row) for act, row in zip(actors, observations, strict=True)] if actors else policy.act(observations)
        )
        observations, rewards, _, ends, infos = zip(
            *(env.step(a) for env, a in zip(envs, actions, strict=True)), strict=True
        )
        rows.append([np.mean(rewards), *(np.mean([info[key.split(".")[0]] for info in infos]) for key in limits)])
        observations, has_ended = list(observations), ends[0]
    score, *sums = np.sum(rows, axis=0)
    return score, [total / (len(rows) if key.endswith("step") else 1) for key, total in zip(limits, sums, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", default="50,51,52,53,54")
    parser.add_argument("--no-limits", action="store_true", help="train without them, to compare the time")
    options = parser.parse_args()
    print("| Task | Seed | Verdict | Return | Share of the reference | Each limit's value | Processor seconds |")
    print("|---" * 7 + "|")
    for task in options.tasks:
        name, steps, limits, reference, episodes = TASKS[task]
        settings = [f"env.id=benchmarks.envs.limited:{name}", f"trainer.total_steps={steps}", "logger=none"]
        settings += [] if options.no_limits else [f"+limits.{key}={bound}" for key, bound in limits.items()]
        for seed in options.seeds.split(","):
            with tempfile.TemporaryDirectory() as folder:
                summary, seconds = processor_seconds(train, *settings, f"seed={seed}", folder=folder)
                score, values = play(load_policy(folder), getattr(limited, name), episodes, limits)
            verdicts = ", ".join("met" if own["met"] else "not met" for own in summary.get("limits", {}).values())
            figures = f"{score:.5g} | {score / reference:.3f} | {', '.join(f'{value:.4g}' for value in values)}"
            print(f"| `{task}` | {seed} | {verdicts} | {figures} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
