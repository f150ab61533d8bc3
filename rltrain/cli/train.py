"""`rltrain [overrides]` and `rltrain -m [overrides]`: Hydra composes the config, and runs a job for each."""

import argparse
import functools
import os
import sys
from types import SimpleNamespace
from typing import Any

import hydra
from hydra._internal import utils as hydra_utils
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.config.arguments import config_flags, tidy
from rltrain.config.hydra_errors import HYDRA_ERRORS, explain
from rltrain.run.composing import rltrains_hydra
from rltrain.run.job import JobFailedError
from rltrain.run.single import run_composed
from rltrain.sweeps.hydra_plugins import supervising
from rltrain.utils.errors import RltrainError
from rltrain.utils.overrides import typed_values


def main(arguments: list[str]) -> int:
    arguments = tidy(arguments)
    _adjust_hydra()
    sys.argv = ["rltrain", *arguments]
    with rltrains_hydra(), supervising() as sweeps:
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
    try:
        return run_composed(composed, HydraConfig.get(), sys.argv)
    except JobFailedError:
        raise SystemExit(1) from None


class _HydraParser(argparse.ArgumentParser):
    def _check_help(self, action: argparse.Action) -> None:
        """From Python 3.14 on, argparse checks each help text here. That of Hydra's `--shell-completion` is no string."""


@functools.cache
def _adjust_hydra() -> None:
    vars(hydra_utils)["argparse"] = SimpleNamespace(**vars(argparse) | {"ArgumentParser": _HydraParser})
    # Hydra then raises its errors for us to explain.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    read_mode = Hydra.get_mode

    def read_mode_if_set(self: Hydra, config_name: str | None, overrides: list[str]) -> Any:
        # Hydra composes the whole config once more to find it, though no built-in file sets it.
        may_be_set = config_flags(sys.argv) or {"hydra.mode", "hydra.searchpath"} & typed_values(overrides).keys()
        return read_mode(self, config_name, overrides) if may_be_set else None

    Hydra.get_mode = read_mode_if_set  # type: ignore[method-assign]
