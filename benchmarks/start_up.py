"""Whole processes, in processor seconds and with warm caches: a run of 200 steps, its evaluation, and each --help.

Usage: start_up.py COMMIT [ROUNDS]
"""

import statistics
import sys
import tempfile
from collections import defaultdict

from against_commit import checkout
from common import processor_seconds, timed

ENVS = ("CartPole-v1", "Pendulum-v1")


def seconds(*arguments, **place):
    # An installed package has its bytecode.
    command = [sys.executable, "-m", "rltrain", *arguments]
    return processor_seconds(timed, command, PYTHONDONTWRITEBYTECODE="", **place)[1]


def run_and_evaluate(env, place):
    with tempfile.TemporaryDirectory() as folder:
        run = seconds(f"env.id={env}", "trainer.total_steps=200", "seed=60", f'hydra.run.dir="{folder}"', **place)
        return {f"A run on {env}": run, f"eval on {env}": seconds("eval", folder, **place)}


def main(commit, rounds=5):
    times = defaultdict(lambda: ([], []))
    with checkout(commit) as earlier:
        for place in ({}, earlier):
            run_and_evaluate(ENVS[0], place)
        for env in ENVS * int(rounds):
            # In turns, so that a slow minute hits both alike.
            for side, place in enumerate(({}, earlier)):
                for name, value in run_and_evaluate(env, place).items():
                    times[name][side].append(value)
    for name, sides in times.items():
        now, then = map(statistics.median, sides)
        print(f"{name}: {then / now:.2f} times as fast; {now:.2f} against {then:.2f} s")
    for command in ("", "resume", "eval", "report", "record", "export"):
        print(f"rltrain {command} --help: {seconds(*command.split(), '--help'):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
