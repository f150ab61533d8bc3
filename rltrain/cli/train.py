"""`rltrain [overrides]` and `rltrain -m [overrides]`: Hydra composes the config, and runs a job for each."""

import contextlib
from typing import Any

from rltrain.config.arguments import tidy
from rltrain.run.hydra_app import allow_own_launcher_configs, run_hydra
from rltrain.run.single import run_composed
from rltrain.sweeps.supervisor import Supervisor
from rltrain.utils.errors import RltrainError


def main(arguments: list[str]) -> int:
    arguments = tidy(arguments)
    sweeps: list[Supervisor] = []

    def supervise(hydra_context: Any, task_function: Any, config: Any) -> Supervisor:
        sweeps.append(Supervisor(hydra_context, config, arguments, held))
        return sweeps[-1]

    allow_own_launcher_configs()
    with contextlib.ExitStack() as held:
        try:
            run_hydra(arguments, lambda composed: run_composed(composed, arguments), supervise)
        finally:
            unfinished = sum(sweep.conclude() for sweep in sweeps)
    if unfinished:
        raise RltrainError(f"{unfinished} of the jobs did not finish. Each has the cause in its train.log.")
    return 0
