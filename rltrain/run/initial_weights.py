"""`trainer.init_from`: starts a new run from a saved policy's weights, under the settings that they were trained with."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rltrain.config.schema import AUTO, Config, NetworkConfig
from rltrain.learning.model import Model
from rltrain.networks import slopes
from rltrain.policy.loading import read_policy
from rltrain.policy.models import action_change_of, check_layout, history_of, load_weights, with_names
from rltrain.specs.limits import OFFSETS
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import CheckpointError, SettingError
from rltrain.utils.trees import Tree

log = logging.getLogger(__name__)

_KEY = "trainer.init_from"
_AGENT_ARCHITECTURE = ("dueling", "head_hidden", "noisy", "categorical", "atoms", "v_min", "v_max", "critic_hidden")


def initial_policy(config: Config) -> dict[str, Any] | None:
    try:
        return read_policy(start, best=False) if (start := config.trainer.init_from) else None
    except CheckpointError as error:
        raise SettingError(_KEY, str(error)) from None


def with_inherited_settings(config: Config, is_chosen: Callable[[str], bool], run_dir: Path | None) -> Config:
    """Takes from the saved policy each setting that its weights depend on, unless the user chose that key.

    A run that has begun takes them from its own checkpoint, since the policy that it started from may be gone.
    """
    for source in [str(path) for path in (run_dir, config.trainer.init_from) if path]:
        # A policy that cannot be read is refused when the run is built.
        with contextlib.suppress(CheckpointError):
            saved = read_policy(source, best=False)["config"]
            break
    else:
        return config
    classes = {f"{section}._target_": saved[section]["_target_"] for section in ("network", "normalizer")}
    config = config.updated({key: target for key, target in classes.items() if not is_chosen(key)})
    now = config.to_dict()
    keys = [(section, name) for section, name in _settings_weights_depend_on(saved, now) if name in saved[section]]
    keys = [
        (section, name)
        for section, name in keys
        if now[section].get(name) == AUTO or not is_chosen(f"{section}.{name}")
    ]
    keys += [("network", name) for name in saved["network"] if config.network.get(name) == AUTO]
    return config.updated({f"{section}.{name}": saved[section][name] for section, name in keys})


def load_initial_weights(model: Model, policy: dict[str, Any]) -> None:
    hint = ""
    try:
        if policy["env"]["id"] is None and policy["has_names"] and policy["spec_hash"] != model.spec.hash:
            hint = " If that run had no env, train it again with this one named, so that it gets the env's spaces."
        check_layout(EnvSpec.from_json(policy["spec"]), model.spec, "The saved run")
        network = NetworkConfig.from_dict("network", policy["config"]["network"])
        if network.has_memory != bool(model.memory):
            raise CheckpointError("network.memory must be as it was in the saved run.")
        if bool(action_change_of(policy)) != bool(model.window):
            raise CheckpointError("env.max_action_change must be set in both runs or in neither.")
        histories = history_of(policy, model.spec), model.history
        if len({(history.actions, history.changes) if history else None for history in histories}) > 1:
            raise CheckpointError("network.history must be as it was in the saved run.")
        saved_agent = policy["config"]["agent"]["_target_"].rpartition(".")[2]
        if saved_agent != type(model.agent).__name__:
            hint = f" They are of {saved_agent}, and this run trains {type(model.agent).__name__}."
        elif isinstance(hidden := policy["config"]["network"].get("hidden"), list):
            hint += f" That run had network.hidden=[{','.join(map(str, hidden))}]."
        policy = with_names(policy)
        load_weights(model, policy | {"weights": _with_own_slopes(policy["weights"], model.arrays(optimizers=False))})
    except CheckpointError as error:
        raise SettingError(_KEY, f"{error}{hint}") from None


def _with_own_slopes(saved: Tree, own: Tree) -> Tree:
    """The weights that respond to the limits' multipliers start afresh, so the two runs may have different limits."""
    if not (isinstance(saved, dict) and isinstance(own, dict)):
        return saved

    def is_for_limits(name: object) -> bool:
        return name == OFFSETS or str(name).endswith((f"{slopes.NAME}.weight", f"{slopes.NAME}.bias"))

    kept = {name: _with_own_slopes(part, own.get(name)) for name, part in saved.items() if not is_for_limits(name)}
    return kept | {name: part for name, part in own.items() if is_for_limits(name)}


def warn_of_other_settings(policy: dict[str, Any], description: dict[str, Any]) -> None:
    """Names each setting under which the loaded weights may act otherwise than in their own run."""
    saved, now = ({"env": side["env"]} | side["config"] for side in (policy, description))
    keys = [("network", "_target_"), ("normalizer", "_target_"), *_settings_weights_depend_on(saved, now)]
    keys += [("env", "wrappers")] if saved["env"]["id"] is not None else []
    keys += [("env", "max_action_change")]
    changes = [
        f"{section}.{name} was {saved[section].get(name)} and is now {now[section].get(name)}"
        for section, name in keys
        if saved[section].get(name) != now[section].get(name)
    ]
    if changes:
        log.warning("The weights of %s may act otherwise than in their own run: %s.", _KEY, "; ".join(changes))


def _settings_weights_depend_on(saved: dict[str, Any], config: dict[str, Any]) -> list[tuple[str, str]]:
    """The keys of one class mean nothing to another, so a section counts only where both sides have the same class."""
    same = [name for name in ("agent", "network", "normalizer") if saved[name]["_target_"] == config[name]["_target_"]]
    keys = [(section, name) for section in same for name in saved[section] | config[section] if name != "_target_"]
    return [
        (section, name)
        for section, name in keys
        if (name in _AGENT_ARCHITECTURE if section == "agent" else name != "rewards" or "agent" in same)
    ]
