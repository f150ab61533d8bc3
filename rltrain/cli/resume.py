"""`rltrain resume DIR [overrides]`."""

import argparse
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from rltrain.cli.catalogue import CONF
from rltrain.cli.hydra_errors import HYDRA_ERRORS, explain
from rltrain.cli.job import JobFailedError, run_job
from rltrain.errors import SettingError, suggest
from rltrain.runs.folder import RunFolder


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("rltrain resume", description="Continues a run from its folder alone.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", default=[], help="such as trainer.total_steps=2e6 or sampler=processes")
    options = parser.parse_args(arguments)
    folder = RunFolder.of_run(options.folder)
    try:
        run_job(folder.path, lambda: overridden_config(folder, options.overrides), tuned="as saved")
    except JobFailedError:
        return 1
    return 0


def overridden_config(folder: RunFolder, overrides: list[str]) -> dict[str, Any]:
    from rltrain.config.saved import read_config

    config = OmegaConf.create(read_config(folder.config_file))
    try:
        for override in OverridesParser.create().parse_overrides(overrides):
            key, value = override.key_or_group, override.value()
            if override.is_sweep_override() or override.is_delete():
                raise SettingError(key, "resume takes one value for each key.")
            if (CONF / key).is_dir():
                _switch_group(config, key, str(value))
            else:
                OmegaConf.update(config, key, value)
    except HYDRA_ERRORS as error:
        raise explain(error, overrides) from None
    plain: Any = OmegaConf.to_container(config)
    return dict(plain)


def _switch_group(config: Any, group: str, option: str) -> None:
    if group not in ("sampler", "logger"):
        raise SettingError(group, "cannot change in the middle of a run. Start a new one with trainer.init_from.")
    options = [file.stem for file in (CONF / group).glob("[!_]*.yaml")]
    if option not in options:
        raise SettingError(group, f"there is no option {option}.{suggest(option, options)}")
    if group == "sampler":
        config.sampler.mode, config.sampler.num_workers = option, None
    else:
        config.logger = OmegaConf.load(CONF / group / f"{option}.yaml")
