"""A single run from its composed config. The command and `rltrain.train` both end here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf

from rltrain.config.composed import own_config_files, tuned_name
from rltrain.run.composing import job_config
from rltrain.run.job import Origin, run_job
from rltrain.storage.folder import RunFolder
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values


def run_composed(composed: DictConfig, context: HydraConf, command: Sequence[str], in_script: bool = False) -> float:
    # Unresolved, since an interpolation in an override is meant for the place that it is put in.
    overrides: Any = OmegaConf.to_container(context.overrides)
    typed, path = typed_values(overrides["task"]), Path(context.runtime.output_dir)
    for group in ("launcher", "sweeper"):
        if f"hydra/{group}" in typed_values(overrides["hydra"]):
            RunFolder(path).remove_if_unused()
            raise SettingError(f"hydra/{group}", "is unused in a single run. Add -m.")
    origin = Origin(
        command=list(command),
        typed_keys=typed,
        tuned=tuned_name(context),
        config_files=own_config_files(context),
        in_script=in_script,
    )
    return run_job(path, lambda: job_config(composed, context, typed, path), origin)
