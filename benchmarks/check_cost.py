"""The share of a 30-second run that goes to comparing its fast programs with eager. It must be under 2%.

    python benchmarks/check_cost.py [--seconds 30] [NAME ...]

A checked call counts whole, though an unchecked one would have taken some of that time too.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import threading
import time

from common import timed

LIMIT = 0.02
RUNS = {
    "dqn": "agent=dqn env.id=CartPole-v1",
    "dqn-no-compiler": "agent=dqn env.id=CartPole-v1 trainer.compile=false",
    "auto-discrete": "agent=auto env.id=CartPole-v1",
    "auto-continuous": "agent=auto env.id=Pendulum-v1",
    "ppo": "agent=ppo env.id=CartPole-v1",
    "sac": "agent=sac env.id=Pendulum-v1",
    "gru": "agent=auto env.id=CartPole-v1 network.memory=gru",
}
ENDLESS = "trainer.total_steps=1000000 trainer.stop_at_return=null"


def measure(name, seconds):
    """Trains in this process until it is stopped, and prints the comparisons' count and seconds, and the run's."""
    from rltrain import cli
    from rltrain.backends.comparison import Comparison

    mismatch, durations = Comparison.mismatch, []

    def timed_mismatch(*arguments, **options):
        started = time.perf_counter()
        problem = mismatch(*arguments, **options)
        durations.append(time.perf_counter() - started)
        assert problem is None, problem
        return problem

    Comparison.mismatch = timed_mismatch
    timer, started = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM)), time.perf_counter()
    timer.daemon = True
    timer.start()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SystemExit):
        sys.argv = ["rltrain", *RUNS[name].split(), *ENDLESS.split(), f'hydra.run.dir="{folder}"']
        cli.main()
    assert durations, "The run ended before its first comparison."
    print(len(durations), sum(durations), time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        return measure(*options.names, options.seconds)
    shares = []
    print("| Run | Comparisons | Their seconds | The run's | Share |\n|---|---|---|---|---|")
    for name in options.names:
        output, _ = timed([sys.executable, __file__, name, f"--seconds={options.seconds}", "--in-process"])
        count, spent, total = map(float, output.splitlines()[-1].split())
        shares.append(spent / total)
        print(f"| {name} | {count:.0f} | {spent:.2f} | {total:.1f} | {shares[-1]:.2%} |", flush=True)
    return max(shares) >= LIMIT


if __name__ == "__main__":
    sys.exit(main())
