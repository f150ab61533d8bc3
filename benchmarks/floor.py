"""How far each loop of loop_speed.py is from the cost of its matrix products plus its env.

Usage: floor.py [WORKLOAD ...]
"""

import contextlib
import io
import logging
import statistics
import sys
import tempfile
import timeit
from collections import Counter

import gymnasium as gym
import torch
from loop_speed import WORKLOADS
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain import cli

SHORT, LONG = 256, 512


class ProductCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.counts[tuple((tuple(matrix.shape), matrix.stride()) for matrix in args[-2:])] += 1
        return func(*args, **kwargs or {})


def products(overrides, steps):
    with tempfile.TemporaryDirectory() as folder, ProductCounter() as counter:
        eager = [word for word in overrides if not word.startswith("trainer.compile")] + ["trainer.compile=eager"]
        sys.argv = ["rltrain", *eager, f"trainer.total_steps={steps}", "trainer.eval_max_steps=1"]
        sys.argv.append(f"hydra.run.dir={folder}")
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            cli.main()
    return counter.counts


def seconds(function, calls=200):
    return min(timeit.repeat(function, number=calls, repeat=5)) / calls


def product_seconds(layouts):
    """With warm caches, in the quicker of torch's two libraries."""
    left, right = (torch.empty_strided(shape, stride).copy_(torch.randn(shape)) for shape, stride in layouts)
    out, weight, inputs = left @ right, right.T.contiguous(), left.contiguous()
    onednn = seconds(lambda: torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""))
    return min(onednn, seconds(lambda: torch.mm(left, right, out=out)))


def env_seconds(env_id):
    env = gym.make(env_id)
    env.reset(seed=0)
    actions = iter([env.action_space.sample() for _ in range(10_000)])
    return seconds(lambda: any(env.step(next(actions))[2:4]) and env.reset(), 2000)


def main():
    torch.set_num_threads(1)
    # The counted runs cut their evaluations short on purpose.
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or [name for name in WORKLOADS if not name.endswith("no-compiler")]:
        work = WORKLOADS[name]
        loop, overrides = statistics.median(work.seconds_a_step() for _ in range(3)), work.overrides
        # The difference of two runs leaves out set-up and warm-up.
        counts = products(overrides, LONG) - products(overrides, SHORT)
        matrices = sum(count * product_seconds(layouts) for layouts, count in counts.items()) / (LONG - SHORT)
        env = env_seconds("Pendulum-v1" if work.algorithm == "SAC" else "CartPole-v1")
        print(
            f"{name}: {loop / (matrices + env):.1f} times its floor; {loop * 1e6:.0f} µs a step, "
            f"against {matrices * 1e6:.0f} of products and {env * 1e6:.0f} of env",
            flush=True,
        )


if __name__ == "__main__":
    main()
