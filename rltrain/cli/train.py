"""`rltrain [overrides]` and `rltrain -m [overrides]`: Hydra composes the config, and runs a job for each."""

import functools
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf

from rltrain.api.job import JobFailedError, run_job
from rltrain.base.errors import RltrainError, SettingError
from rltrain.base.overrides import typed_values
from rltrain.cli.default_agent import apply_default_agent
from rltrain.config.arguments import config_flags, tidy
from rltrain.config.composed import checked_config, tuned_name
from rltrain.config.hydra_errors import HYDRA_ERRORS, explain
from rltrain.storage.folder import RunFolder
from rltrain.sweeps.hydra_plugins import supervising


def main(arguments: list[str]) -> int:
    arguments = tidy(arguments)
    _adjust_hydra()
    sys.argv = ["rltrain", *arguments]
    with supervising() as sweeps:
        try:
            hydra.main("pkg://rltrain.conf", "config", version_base="1.3")(task)()
        except HYDRA_ERRORS as error:
            raise explain(error, arguments) from None
        finally:
            unfinished = sum(sweep.conclude() for sweep in sweeps)
    if unfinished:
        raise RltrainError(f"{unfinished} of the jobs did not finish. Each has the cause in its train.log.")
    return 0


def task(composed: DictConfig) -> float:
    """A single run. A sweep's jobs go through `sweeps.task`."""
    context = HydraConfig.get()
    # Unresolved, since an interpolation in an override is meant for the place that it is put in.
    overrides: Any = OmegaConf.to_container(context.overrides)
    typed = typed_values(overrides["task"])
    for group in ("launcher", "sweeper"):
        if f"hydra/{group}" in typed_values(overrides["hydra"]):
            RunFolder(context.runtime.output_dir).remove_if_unused()
            raise SettingError(f"hydra/{group}", "is unused in a single run. Add -m.")
    tuned = tuned_name(context)
    try:
        return run_job(
            Path(context.runtime.output_dir),
            lambda: checked_config(composed, context, typed),
            typed,
            tuned and f"{tuned} (tuned=none turns them off)",
        )
    except JobFailedError:
        raise SystemExit(1) from None


@functools.cache
def _unique() -> str:
    return secrets.token_hex(3)


@functools.cache
def _adjust_hydra() -> None:
    # Hydra then raises its errors for us to explain.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # A launcher pickles the resolver, and Hydra hands its cached value on to each job.
    OmegaConf.register_new_resolver("unique", _unique, replace=True, use_cache=True)
    apply_default_agent()
    read_mode = Hydra.get_mode

    def read_mode_if_set(self: Hydra, config_name: str | None, overrides: list[str]) -> Any:
        # Hydra composes the whole config once more to find it, though no built-in file sets it.
        may_be_set = config_flags(sys.argv) or {"hydra.mode", "hydra.searchpath"} & typed_values(overrides).keys()
        return read_mode(self, config_name, overrides) if may_be_set else None

    Hydra.get_mode = read_mode_if_set  # type: ignore[method-assign]
    read_header = ConfigSource._get_header_dict

    def read_header_leniently(text: str) -> dict[str, str | None]:
        # Hydra would miss a `# @package` line behind a byte-order mark, another comment, or `---`.
        lines = (line.removeprefix("---") for line in text.removeprefix("\ufeff").splitlines())
        return read_header("\n".join(line for line in lines if not re.match(r"\s*#(?!\s*@package)|%YAML", line)))

    ConfigSource._get_header_dict = staticmethod(read_header_leniently)  # type: ignore[method-assign,assignment]
