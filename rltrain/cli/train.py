"""`rltrain [overrides]` and `rltrain -m [overrides]`: Hydra composes the config, and runs a job for each."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig

from rltrain.config.arguments import tidy
from rltrain.config.hydra_app import run_hydra
from rltrain.run.composing import run_single
from rltrain.sweeps.supervisor import Supervisor
from rltrain.utils.errors import RltrainError


def main(arguments: list[str]) -> int:
    arguments = tidy(arguments)
    with supervising(arguments) as supervise:
        run_hydra(arguments, lambda composed: run_single(composed, arguments), launcher=supervise)
    return 0


@contextlib.contextmanager
def supervising(arguments: list[str]) -> Iterator[Callable[..., Supervisor]]:
    """Gives a function that starts a sweep's supervisor. However that sweep ends, its jobs are listed."""
    sweeps: list[Supervisor] = []

    def supervise(hydra_context: HydraContext, task_function: Any, config: DictConfig) -> Supervisor:
        sweeps.append(Supervisor(hydra_context, config, arguments, held))
        return sweeps[-1]

    with contextlib.ExitStack() as held:
        try:
            yield supervise
        finally:
            unfinished = sum(sweep.conclude() for sweep in sweeps)
    if unfinished:
        raise RltrainError(f"{unfinished} of the jobs did not finish. Each has the cause in its train.log.")
