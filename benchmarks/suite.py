"""`agent=auto` with no preset on a suite of envs: the final policy's score, as the median of three seeds.

It prints a Markdown table, in which a median that misses its goal is bold. Runs are kept under outputs/suite/LABEL, so
finished ones are reused and stopped ones go on. After a change, delete that folder or choose another label. Several
processes may run at once, on different rows or seeds.

    suite.py messy hopper --seeds 30,31,32
    suite.py tank spill --label one_step buffer.n_step=1
    suite.py standard plants --label open trainer.total_steps=auto
    suite.py cartpole --label extended --extend-from 500 trainer.total_steps=12000
    suite.py --commit HEAD~10 pendulum
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.extend(map(str, Path(__file__).resolve().parents[:2]))

import gymnasium as gym
import numpy as np
import torch
from against_commit import checkout
from common import processor_seconds, train
from real_units import SCORED_SEEDS, mean_return
from suite_rows import GROUPS, ROWS

from benchmarks.envs.field import mpc_lead, tuned_pid
from rltrain import load_policy

RUNS = Path("outputs/suite")
# Only the final policy is scored, and that happens here.
NO_EVALUATION = ("trainer.eval_every=null", "trainer.eval_episodes=0", "logger=none")


def score(row, start):
    """`start(env)` gives `act(observation, info)` for one episode. Every player gets the same episodes."""
    env, scores = row.make_env(), []
    for seed in range(SCORED_SEEDS[0], SCORED_SEEDS[0] + row.episodes):
        total = mean_return(env, start(env), [seed])
        scores.append(env.final_score() if hasattr(env, "final_score") else total)
    return statistics.fmean(scores)


def score_policy(row, policy):
    def start(_):
        actor = policy.start()
        return lambda observation, info: actor(observation, info.get("action_mask"))

    return score(row, start)


def random_play(row):
    random = np.random.default_rng(0)

    def start(env):
        env.action_space.seed(int(random.integers(2**31)))

        def act(observation, info):
            mask = observation.get("action_mask") if isinstance(observation, dict) else info.get("action_mask")
            return env.action_space.sample(None if mask is None else np.int8(mask))

        return act

    return score(row, start)


def run_auto(row, seed, folder, overrides, first_steps):
    """`seconds` is the processor time of the whole process and any compiler. It is unknown for a run that was resumed."""
    is_resumed, settings = (folder / "checkpoints").exists(), [*row.overrides, *NO_EVALUATION, f"seed={seed}"]
    if first_steps and not is_resumed:
        train("agent=auto", *settings, *overrides, f"trainer.total_steps={first_steps}", folder=folder)
    summary, seconds = processor_seconds(train, "agent=auto", *settings, *overrides, folder=folder)
    final = score_policy(row, load_policy(folder))
    return {"score": final, "seconds": None if is_resumed else seconds, "steps": summary["env_steps"]}


def run_peer(row, seed):
    """Stable-Baselines3's DQN, SAC or PPO, whichever is the first to take the actions. None of them reads masks."""
    from stable_baselines3 import DQN, PPO, SAC

    env, started = row.make_env(), time.process_time()
    kinds = {gym.spaces.Discrete: DQN, gym.spaces.Box: SAC, gym.spaces.MultiDiscrete: PPO}
    algorithm, first = kinds[type(env.action_space)], int(getattr(env.action_space, "start", np.zeros(1)).min())
    if first:
        env = gym.wrappers.TransformAction(env, lambda action: action + first, gym.spaces.Discrete(env.action_space.n))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    model = algorithm(policy, env, seed=seed, device="cpu").learn(row.steps)
    seconds = time.process_time() - started

    def act(observation, _):
        action = model.predict(observation, deterministic=True)[0] + first
        return action if action.ndim else int(action)

    return {"score": score(row, lambda _: act), "seconds": seconds}


def kept(file, settings, measure, *arguments):
    """What `measure` returns, from `file` if it has been measured before."""
    if not file.exists():
        result = measure(*arguments) | {"settings": settings}
        file.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be reading it.
        (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(result))
        draft.replace(file)
    result = json.loads(file.read_text())
    if result.get("settings") != settings:
        sys.exit(f"{file} was measured with other settings: {result.get('settings')}. Delete it, or change --label.")
    return result


def references(name, label):
    """The row's goal, its rule's score, and for a plant how far an MPC leads that."""

    def measure(row):
        rule = row.rule and score(row, row.rule)
        lead = mpc_lead(**row.kwargs) if row.rule is tuned_pid else None
        return {"goal": row.times_rule * rule if row.goal is None else row.goal, "rule": rule, "mpc_lead": lead}

    row = ROWS[name]
    return kept(RUNS / label / name / "references.json", [row.goal, row.times_rule, row.episodes], measure, row)


def result_of(name, seed, options):
    row, folder = ROWS[name], RUNS / options.label / name / f"seed-{seed}"
    run = (
        (run_peer, row, seed) if options.peer else (run_auto, row, seed, folder, options.overrides, options.extend_from)
    )
    settings = [*row.overrides, *options.overrides, options.commit, options.peer, *filter(None, [options.extend_from])]
    return kept(folder / "result.json", settings, *run)


def shown(value):
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_baselines(names, label):
    print_header("Row", "Random play", "Its rule", "Goal")
    for name in names:
        known = references(name, label)
        print_row(f"`{name}`", *map(shown, (random_play(ROWS[name]), known["rule"], known["goal"])))


def print_scores(names, options):
    print_header("Row", "Steps", "Its rule", "Goal", "Median", "Each seed", "Seconds")
    shares = {}
    for name in names:
        if options.peer and isinstance(ROWS[name].make_env().action_space, gym.spaces.Dict):
            print_row(f"`{name}`", "", "", "", "Takes no `Dict` of actions", "", "")
            continue
        known, steps = references(name, options.label), ROWS[name].steps
        results = [result_of(name, int(seed), options) for seed in options.seeds.split(",")]
        scores, seconds = ([each[key] for each in results if each[key] is not None] for key in ("score", "seconds"))
        median, taken = statistics.median(scores), [each.get("steps", steps) for each in results]
        lengths = ", ".join(f"{count:,} ({count / steps:.1f}x)" for count in taken)
        print_row(
            f"`{name}`",
            lengths if set(taken) != {steps} else f"{steps // 1000}k" if steps < 10**6 else f"{steps / 10**6:g}M",
            *map(shown, (known["rule"], known["goal"])),
            shown(median) if median >= known["goal"] else f"**{shown(median)}**",
            ", ".join(map(shown, scores)),
            f"{statistics.median(seconds):.0f}" if seconds else "",
        )
        if known["mpc_lead"]:
            shares[name] = (median - known["rule"]) / known["mpc_lead"]
    if shares:
        each = ", ".join(f"`{name}` {share:.2f}" for name, share in shares.items())
        print(f"\nShares of the MPC's lead over the PID: {each}. Their median is {np.median([*shares.values()]):.2f}.")


def parse_options():
    groups = "\n".join(f"{group}: {', '.join(rows)}" for group, rows in GROUPS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=groups, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="ROW|GROUP|KEY=VALUE", help="the default is the standard group")
    parser.add_argument("--seeds", default="10,11,12", help="tune on others")
    parser.add_argument("--label", help="the folder for these runs, which overrides need")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--peer", action="store_true", help="train with Stable-Baselines3's defaults")
    modes.add_argument("--commit", help="train with that commit's rltrain")
    modes.add_argument("--extend-from", type=int, metavar="STEPS", help="finish a run this short, and extend it")
    modes.add_argument("--baselines", action="store_true", help="only score random play and the rules")
    options = parser.parse_intermixed_args()
    options.overrides = [word for word in options.words if "=" in word]
    chosen = [word for word in options.words if "=" not in word] or ["standard"]
    if unknown := set(chosen) - ROWS.keys() - GROUPS.keys():
        parser.error(f"no such rows or groups: {', '.join(sorted(unknown))}")
    if (options.overrides or options.extend_from) and (options.peer or not options.label):
        parser.error("overrides and --extend-from need a --label, and do not apply to --peer")
    options.label = options.label or options.commit or ("peer" if options.peer else "auto")
    return list(dict.fromkeys(name for word in chosen for name in GROUPS.get(word, [word]))), options


def main():
    names, options = parse_options()
    torch.set_num_threads(1)
    if options.baselines:
        print_baselines(names, options.label)
    elif options.commit and os.environ.get("SUITE_COMMIT") != options.commit:
        # That commit's own code scores its policies too, since no migration covers an unreleased format.
        with checkout(options.commit) as environment:
            environment |= {"SUITE_COMMIT": options.commit}
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | environment).returncode)
    else:
        print_scores(names, options)


if __name__ == "__main__":
    main()
