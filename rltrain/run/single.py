"""From a config that Hydra has composed to a job. The command, `rltrain.train` and sweeps all come through here."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rltrain.config.composed import checked_config, chosen_keys, own_config_files, tuned_name
from rltrain.run.job import Origin, run_job
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values


def job_config(
    composed: DictConfig, context: HydraConf, typed: Collection[str], run_dir: Path | None
) -> dict[str, Any]:
    """One job's plain config. `typed` are the keys on its command line, and `run_dir` is its folder, if that is known."""
    config = checked_config(composed, context, typed)
    sections = [config.get(name) for name in ("trainer", "agent", "network", "normalizer")]
    if all(isinstance(section, dict) for section in sections) and isinstance(config["trainer"].get("init_from"), str):
        # It imports torch, which a mistyped command should not have to wait for.
        from rltrain.run.initial_weights import inherit_settings

        inherit_settings(config, chosen_keys(context, typed), run_dir)
    return config


def run_composed(composed: DictConfig, arguments: Sequence[str], in_script: bool = False) -> float:
    context = HydraConfig.get()
    # Unresolved, since an interpolation in an override is meant for the place that it is put in.
    overrides: Any = OmegaConf.to_container(context.overrides)
    typed, path = typed_values(overrides["task"]), Path(context.runtime.output_dir)

    def get_config() -> dict[str, Any]:
        if unused := sorted({"hydra/launcher", "hydra/sweeper"} & typed_values(overrides["hydra"]).keys()):
            raise SettingError(unused[0], "is unused in a single run. Add -m.")
        return job_config(composed, context, typed, path)

    origin = Origin(
        command=["rltrain", *arguments],
        typed_keys=typed,
        tuned=tuned_name(context),
        config_files=own_config_files(context),
        in_script=in_script,
    )
    return run_job(path, get_config, origin)
