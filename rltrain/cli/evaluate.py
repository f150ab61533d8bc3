"""`rltrain eval RUN`."""

import argparse
import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from rltrain.runs.folder import RunFolder
from rltrain.settings import Count, Natural, check


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("rltrain eval", description="Scores a saved policy, acting greedily.")
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--episodes", metavar="N", help="default: the run's trainer.eval_episodes")
    parser.add_argument("--seed", metavar="S", help="default: the run's, which reproduces its own evaluation")
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    options = parser.parse_args(arguments)
    episodes, seed = check("--episodes", options.episodes, Count | None), check("--seed", options.seed, Natural | None)
    folder = RunFolder.of_run(options.run)
    with _output_to_stderr():
        scores = evaluate(folder, episodes, seed, options.best)
    if options.json:
        print(json.dumps(scores))
    else:
        print(
            f"The policy from step {scores['env_steps']:,} scores {scores['return_mean']:.1f} "
            f"(standard deviation {scores['return_std']:.1f}) over {scores['episodes']} episodes."
        )
    return 0


def evaluate(folder: RunFolder, episodes: int | None, seed: int | None, best: bool) -> dict[str, Any]:
    import torch

    from rltrain.analysis.policy import read_policy
    from rltrain.config.assembly import build_evaluator
    from rltrain.config.models import restore_model
    from rltrain.config.saved import read_config
    from rltrain.execution.executor import Executor

    config, policy = read_config(folder.config_file), read_policy(folder.path, best)
    torch.set_num_threads(config["trainer"]["threads"])
    # The hook steers training alone, so its module need not be at hand.
    config["sampler"]["hook"] = {"_target_": "rltrain.sampling.hooks.StepsHook"}
    with contextlib.ExitStack() as cleanup:
        evaluator = build_evaluator(
            config,
            restore_model(policy),
            Executor("traced", torch.device("cpu")),
            cleanup,
            episodes or config["trainer"]["eval_episodes"],
            config["seed"] if seed is None else seed,
        )
        return (evaluator.evaluate() or {}) | {"env_steps": policy["env_steps"]}


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Whatever an env prints, from Python, native code or a worker, stays out of the result."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)
