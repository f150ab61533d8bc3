"""The commands that train: `rltrain [overrides]`, `rltrain -m [overrides]` and `rltrain resume`."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig

from rltrain.config.arguments import quoted, tidy
from rltrain.config.composed import for_resume
from rltrain.config.hydra_app import run_hydra
from rltrain.run.job import run_job, run_single
from rltrain.storage.folder import RunFolder
from rltrain.storage.manifest import Job, Manifest
from rltrain.sweeps.supervisor import ResumedSweep, Supervisor
from rltrain.utils.errors import RltrainError, SettingError
from rltrain.utils.overrides import typed_values

_BUDGET = ("trainer.total_steps", "trainer.max_time", "trainer.schedule_ends", "data.updates")


def train(arguments: list[str]) -> None:
    arguments = tidy(arguments)
    _run(arguments, "launcher", Supervisor, arguments)


def resume(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rltrain resume", description="Continues a run or a sweep from its folder alone.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", default=[], help="such as trainer.total_steps=2e6 or sampler=processes")
    parser.add_argument("--finish", action="store_true", help="wind a stopped run down now, and evaluate it")
    options = parser.parse_intermixed_args(arguments)
    manifest, overrides = Manifest(Path(options.folder).expanduser().absolute()), options.overrides
    sweep_dir = f"hydra.sweep.dir={quoted(str(manifest.folder))}"
    if options.finish and manifest.file.exists():
        raise SettingError("--finish", f"takes one run. Name a job's folder inside {options.folder}.")
    if options.finish and (budget := [key for key in typed_values(overrides) if key in _BUDGET]):
        raise SettingError("--finish", f"sets the budget itself, so leave out {' and '.join(budget)}.")
    if manifest.search:
        train(_with_overrides(manifest.search, [*overrides, sweep_dir]))
    elif manifest.file.exists():
        launcher = [word for word in overrides if word.startswith("hydra/launcher=")]
        _run(tidy(["-m", sweep_dir, *launcher]), "sweeper", ResumedSweep, overrides)
    else:
        folder, command = RunFolder.of_run(options.folder), ["rltrain", "resume", *arguments]
        run_job(folder.path, lambda: Job(for_resume(folder.config(), overrides), command), finishes=options.finish)


def _with_overrides(command: list[str], overrides: list[str]) -> list[str]:
    replaced = tuple(f"{key}=" for key in typed_values(overrides))
    if "hydra/launcher=" in replaced:
        replaced += ("hydra.launcher.",)
    return [*(word for word in command if not word.startswith(replaced)), *overrides]


def _run(arguments: list[str], role: str, kind: type[Supervisor], words: list[str]) -> None:
    """If the command is a sweep, Hydra gets a supervisor in that `role`. However the sweep ends, its jobs are listed."""
    sweeps: list[Supervisor] = []

    def supervise(hydra_context: HydraContext, task_function: Any, config: DictConfig) -> Supervisor:
        sweeps.append(kind(hydra_context, config, words, held))
        return sweeps[-1]

    with contextlib.ExitStack() as held:
        try:
            run_hydra(arguments, lambda composed: run_single(composed, arguments), **{role: supervise})
        finally:
            unfinished = sum(sweep.conclude() for sweep in sweeps)
    if unfinished:
        raise RltrainError(f"{unfinished} of the jobs did not finish. Each has the cause in its train.log.")
