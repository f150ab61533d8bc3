"""`rltrain [overrides]` and `rltrain -m [overrides]`: Hydra composes the config, and runs a job for each."""

import functools
import math
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.cli.arguments import tidy
from rltrain.cli.composition import check_choices, drop_tuned_priorities, plain_config, tuned_name
from rltrain.cli.hydra_errors import HYDRA_ERRORS, explain
from rltrain.cli.job import JobFailedError, run_job
from rltrain.errors import RltrainError

_failed_jobs: list[str] = []


def main(arguments: list[str]) -> int:
    arguments = tidy(arguments)
    _adjust_hydra()
    _failed_jobs.clear()
    sys.argv = ["rltrain", *arguments]
    try:
        hydra.main("pkg://rltrain.conf", "config", version_base="1.3")(task)()
    except HYDRA_ERRORS as error:
        raise explain(error, arguments) from None
    if _failed_jobs:
        raise RltrainError(f"These jobs failed, each with the cause in its train.log: {', '.join(_failed_jobs)}")
    return 0


def task(composed: DictConfig) -> float:
    """Returns the final policy's score, which is what a sweeper maximises; or NaN if a sweep's job failed."""
    context = HydraConfig.get()
    typed = {override.partition("=")[0].lstrip("+~") for override in context.overrides.task}

    def read() -> dict[str, Any]:
        config = plain_config(composed)
        check_choices(config, context, typed)
        drop_tuned_priorities(config, context, typed)
        return config

    in_sweep = context.mode is RunMode.MULTIRUN
    name = f"Job {context.job.num} ({' '.join(context.overrides.task)})" if in_sweep else None
    tuned = tuned_name(context)
    folder = Path(context.runtime.output_dir)
    try:
        return run_job(folder, read, typed, tuned and f"{tuned} (tuned=none turns them off)", name)
    except JobFailedError:
        if not in_sweep:
            raise SystemExit(1) from None
        _failed_jobs.append(str(folder))
        return math.nan


@functools.cache
def _adjust_hydra() -> None:
    # Hydra then raises its errors for us to explain.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    OmegaConf.register_new_resolver("unique", functools.cache(lambda: secrets.token_hex(3)), replace=True)
    read_header = ConfigSource._get_header_dict

    def read_header_leniently(text: str) -> dict[str, str | None]:
        # Hydra would miss a `# @package` line behind a byte-order mark or another comment.
        lines = text.removeprefix("\ufeff").splitlines()
        return read_header("\n".join(line for line in lines if not re.match(r"\s*#(?!\s*@package)", line)))

    ConfigSource._get_header_dict = staticmethod(read_header_leniently)  # type: ignore[method-assign,assignment]
