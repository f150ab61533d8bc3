"""Applies overrides to a saved config, which Hydra does not compose again."""

from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from rltrain.config.catalogue import CONF
from rltrain.config.hydra_errors import HYDRA_ERRORS, explain
from rltrain.config.secrets import escaped, is_reference, resolved
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import map_text


def overridden(saved: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    # Stored text is literal, apart from references to environment variables.
    config = OmegaConf.create(map_text(lambda _, text: text if is_reference(text) else escaped(text), saved))
    try:
        for override in OverridesParser.create().parse_overrides(overrides):
            key, value = override.key_or_group, override.value()
            if override.is_sweep_override() or override.is_delete():
                raise SettingError(key, "resume takes one value for each key.")
            if (CONF / key).is_dir():
                _switch_group(config, key, value)
            else:
                OmegaConf.update(config, key, value)
        return resolved(config)
    except HYDRA_ERRORS as error:
        raise explain(error, overrides) from None


def _switch_group(config: Any, group: str, option: Any) -> None:
    if group == "logger" and isinstance(option, list):
        config.logger = {name: _option(group, name) for name in option}
        return
    if group not in ("sampler", "logger"):
        raise SettingError(group, "cannot change in the middle of a run. Start a new one with trainer.init_from.")
    node = _option(group, str(option))
    if group == "sampler" and (option == "ray") != (config.sampler.mode == "ray"):
        raise SettingError(group, "cannot change to or from ray. Start a new run with trainer.init_from.")
    if group == "sampler":
        config.sampler.mode, config.sampler.num_workers = option, None
    else:
        config.logger = node


def _option(group: str, name: str) -> Any:
    options = [file.stem for file in (CONF / group).glob("[!_]*.yaml")]
    if name not in options:
        raise SettingError(group, f"there is no option {name}.{suggest(name, options)}")
    return OmegaConf.load(CONF / group / f"{name}.yaml")
