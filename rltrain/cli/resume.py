"""`rltrain resume DIR [overrides]`."""

import argparse
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from rltrain.cli.catalogue import CONF
from rltrain.cli.hydra_errors import HYDRA_ERRORS, explain
from rltrain.cli.job import JobFailedError, run_job
from rltrain.config.saved import read_config
from rltrain.errors import SettingError, suggest
from rltrain.runs.folder import RunFolder
from rltrain.sweeps.manifest import Manifest
from rltrain.sweeps.names import typed_values


def main(arguments: list[str]) -> int:
    description = "Continues a run or a sweep from its folder alone."
    parser = argparse.ArgumentParser("rltrain resume", description=description)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", default=[], help="such as trainer.total_steps=2e6 or sampler=processes")
    options = parser.parse_args(arguments)
    if (manifest := Manifest(Path(options.folder).expanduser().absolute())).file.exists():
        return _resume_sweep(manifest, options.overrides)
    folder = RunFolder.of_run(options.folder)
    try:
        run_job(folder.path, lambda: overridden(read_config(folder.config_file), options.overrides), tuned="as saved")
    except JobFailedError:
        return 1
    return 0


def _resume_sweep(manifest: Manifest, overrides: list[str]) -> int:
    from rltrain.cli import train

    folder = f"hydra.sweep.dir={_quoted(str(manifest.folder))}"
    if manifest.search:
        replaced = tuple(f"{key}=" for key in typed_values([*overrides, folder]))
        if "hydra/launcher=" in replaced:
            replaced += ("hydra.launcher.",)
        return train.main([*(word for word in manifest.search if not word.startswith(replaced)), *overrides, folder])
    launcher = [override for override in overrides if override.startswith("hydra/launcher=")]
    others = ",".join(_quoted(override) for override in overrides if override not in launcher)
    sweeper = [f"hydra.sweeper.overrides=[{others}]", f"hydra.sweeper.keeps_launcher={not launcher}"]
    return train.main(["-m", "hydra/sweeper=saved", *sweeper, *launcher, folder])


def _quoted(text: str) -> str:
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def overridden(saved: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    config = OmegaConf.create(saved)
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
    if group == "sampler" and (option == "ray") != (config.sampler.mode == "ray"):
        raise SettingError(group, "cannot change to or from ray. Start a new run with trainer.init_from.")
    if group == "sampler":
        config.sampler.mode, config.sampler.num_workers = option, None
    else:
        config.logger = OmegaConf.load(CONF / group / f"{option}.yaml")
