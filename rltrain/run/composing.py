"""From a config that Hydra has composed to a job. The command, `rltrain.train` and sweeps all come through here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rltrain.config.composed import checked_config, chosen_keys, own_config_files, tuned_name
from rltrain.config.schema import Config
from rltrain.run.job import Caller, run_job
from rltrain.storage.manifest import Job
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values


def job_of(composed: DictConfig, arguments: Sequence[str], run_dir: Path | None = None) -> Job:
    """Call while Hydra's context is that of `composed`. `arguments` are those of a command that runs this job alone."""
    context, overrides = HydraConfig.get(), _overrides("task")
    typed = typed_values(overrides)
    config = Config.from_dict(checked_config(composed, context, typed))
    if config.trainer.init_from:
        # It imports torch, which a mistyped command should not have to wait for.
        from rltrain.run.initial_weights import with_inherited_settings

        config = with_inherited_settings(config, chosen_keys(context, typed), run_dir)
    return Job(config.to_dict(), ["rltrain", *arguments], overrides, tuned_name(context), own_config_files(context))


def run_single(composed: DictConfig, arguments: Sequence[str], caller: Caller = "command") -> float:
    path = Path(HydraConfig.get().runtime.output_dir)

    def get_job() -> Job:
        if unused := sorted({"hydra/launcher", "hydra/sweeper"} & typed_values(_overrides("hydra")).keys()):
            raise SettingError(unused[0], "is unused in a single run. Add -m.")
        return job_of(composed, arguments, path)

    return run_job(path, get_job, caller)


def _overrides(kind: str) -> list[str]:
    # Unresolved, since an interpolation in an override is meant for the place that it is put in.
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides)
    return list(overrides[kind])
