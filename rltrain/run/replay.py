"""Builds a run's buffers, in the host's or a GPU's memory, and loads `data.source` into them."""

import gc
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rltrain.config.schema import TABLE_KEYS, Config, DataSettings, EnvConfig
from rltrain.datasets.blocks import BlockReader
from rltrain.datasets.dataset import KEY, DataSet
from rltrain.datasets.minari_format import MinariDataSet
from rltrain.datasets.npz import open_npz
from rltrain.datasets.roles import Roles
from rltrain.datasets.sources import is_table, matching_files
from rltrain.datasets.spaces import check_same_spaces
from rltrain.datasets.table import ReadRules
from rltrain.learning.model import Model
from rltrain.logs.progress import ProgressDisplay
from rltrain.replay.buffer import ReplayBuffer, load_kernels
from rltrain.replay.device import DeviceReplay
from rltrain.replay.hindsight import GoalRule
from rltrain.replay.history import TransitionsWithHistory, newest_steps
from rltrain.replay.mixed import MixedReplay
from rltrain.replay.ring import bytes_per_row
from rltrain.specs.spaces import EnvSpec
from rltrain.training.held_out import HeldOut
from rltrain.training.support import StepSample, warn_if_unexplored
from rltrain.utils.errors import SettingError
from rltrain.utils.numbers import counted
from rltrain.utils.seeding import derive_seed

log = logging.getLogger(__name__)

# Replay may take this share of a GPU's free memory. The rest is for episodes' final frames, and for the update.
_SHARE_OF_DEVICE = 0.6
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.5
_STEPS_BETWEEN_REPORTS = 20_000


def build_buffer(config: Config, model: Model, rule: GoalRule | None, may_use_device: bool) -> Any:
    """For the steps that the run takes itself."""
    supplied = _supplied(config, model, "buffer") | {"num_envs": config.sampler.num_envs}
    buffer = config.buffer.for_constructor.build(**supplied)
    for name in ("gamma", "num_envs"):
        if hasattr(buffer, name) and getattr(buffer, name) != supplied[name]:
            raise SettingError(
                "buffer._target_",
                f"its {name} is {getattr(buffer, name)}, and the run's is {supplied[name]}. Let its constructor take "
                "**kwargs, and pass them on.",
            )
    if model.agent.is_on_policy:
        buffer.memory_size, buffer.history_size = (model.memory_size, 0) if model.memory else (0, model.memory_size)
        return buffer
    if isinstance(buffer, ReplayBuffer):
        _compose(buffer, config, model, rule)
    load_kernels()
    is_on_device = may_use_device and not (rule or config.limits) and _goes_on_device(config, model)
    return DeviceReplay(buffer, model.device) if is_on_device else buffer


def _data_buffer(config: Config, model: Model, capacity: int, rule: GoalRule | None, is_held_out: bool) -> ReplayBuffer:
    """For logged steps. It is the built-in class, whatever the run's own buffer is."""
    kept = ("n_step", "reward_clip", *(() if is_held_out else ("per", "min_priority", "priority")))
    component = config.buffer.for_constructor
    component = replace(component.without(*component.arguments.keys() - kept), target="rltrain.ReplayBuffer")
    try:
        rows = max(capacity, component.get("n_step", 1))
        buffer: ReplayBuffer = component.build(capacity=rows, **_supplied(config, model, "data"))
    except SettingError as error:
        if error.key != "buffer.capacity":
            raise
        problem = f"its {capacity:,} steps do not fit: {error.problem.partition('. Lower')[0]}."
        raise SettingError("data.source", problem) from None
    return _compose(buffer, config, model, rule, is_logged=True)


def _compose(
    buffer: ReplayBuffer, config: Config, model: Model, rule: GoalRule | None, is_logged: bool = False
) -> ReplayBuffer:
    buffer.compose(model.memory_size if model.memory else 0, rule, is_logged)
    if model.history:
        # The test for hidden state replaces this view if earlier actions turn out to affect the plant.
        is_for_limit_alone = "network.history" in config.derived and not config.network.history
        buffer.view = TransitionsWithHistory(model.history, relabels_as_first=is_for_limit_alone)
    return buffer


def free_bytes(device: str) -> int:
    # What a sweep's earlier jobs have left, to the collector or in torch's cache, would count as used.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(torch.device(device).index or 0)[0]


def _supplied(config: Config, model: Model, stream: str) -> dict[str, Any]:
    return {
        "observation_space": model.spec.observation_space,
        "action_space": model.spec.agent_action_space,
        "seed": derive_seed(config.seed, stream),
        "gamma": model.agent.gamma,
        "frame_stack": config.env.frame_stack,
    }


def _goes_on_device(config: Config, model: Model) -> bool:
    choice, spec = config.trainer.replay_on, model.spec
    if not config.uses_gpu or choice == "host" or config.data.source or config.buffer.cls is not ReplayBuffer:
        return False
    # Only the host can add these to a batch, and a faster run must not be a worse one.
    may_get_history = model.history or "network.history" in config.derived
    if choice == "auto" and (may_get_history or model.agent.novelty_strength()):
        return False
    row = bytes_per_row(spec.observation_space, spec.agent_action_space, config.env.frame_stack)
    needed, free = row * config.buffer.get("capacity", 0), free_bytes(config.device)
    sizes = f"replay needs {needed / 1e9:.1f} GB, and {config.device} has {free / 1e9:.1f} GB free"
    if choice == "device" and needed > free:
        raise SettingError("trainer.replay_on", f"{sizes}. Use host, or lower buffer.capacity.")
    if choice == "auto" and needed > _SHARE_OF_DEVICE * free:
        log.info("Replay stays in host memory: %s.", sizes)
        return False
    return True


def holds_out(config: Config) -> bool:
    """Whether the run is scored on held-out data, since it has no env to evaluate in."""
    return config.is_offline and not (config.has_env and config.trainer.eval_episodes)


def open_data(config: Config, env: EnvSpec | None, checkpoint: dict[str, Any] | None) -> DataSet | None:
    if (source := config.data.source) is None:
        return None
    section, path, rules = config.env, Path(source), _read_rules(config, checkpoint)
    data: DataSet
    if is_table(path):
        # It imports DuckDB, which is an extra.
        from rltrain.datasets.tabular import TabularDataSet

        frame = env and env.unstacked(section.frame_stack)
        data = TabularDataSet(matching_files(path), _roles(config.data), rules, frame)
    else:
        data = open_npz(path, rules) if path.is_file() else MinariDataSet(path, section.drop_keys)
    if not data.lengths.sum():
        raise SettingError(KEY, f"{source} has no steps.")
    needs_order = {"network.memory": config.network.has_memory, "env.frame_stack": section.frame_stack > 1}
    needs_order["env.max_action_change"] = bool(section.max_action_change)
    if data.is_shuffled and (key := next(filter(needs_order.get, needs_order), None)):
        raise SettingError(key, f"needs the steps in order, and the rows of {source} are shuffled.")
    limit = section.max_episode_steps or getattr(gym.registry.get(section.id or ""), "max_episode_steps", None)
    if limit and data.lengths.max() > limit and not (data.declared or data.is_shuffled or config.data.time):
        log.warning(
            "%s has an episode of %d steps, and the env's time limit is %d. If it holds several, flag their ends in timeouts, "
            "or for a table with data.episode.",
            KEY, data.lengths.max(), limit,
        )  # fmt: skip
    if env and data.declared:
        check_same_spaces(data.declared, env, section.frame_stack, bool(section.action_bounds))
    return data


def _roles(settings: DataSettings) -> Roles:
    def listed(value: Any) -> list[Any]:
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    observations, actions, *single, _ = ([str(name) for name in listed(getattr(settings, key))] for key in TABLE_KEYS)
    reward, time, episode, terminal = (names[0] if names else None for names in single)
    missing = None if settings.missing is None else listed(settings.missing)
    return Roles(observations, actions, reward, time, episode, terminal, missing)


def with_column_names(spec: EnvSpec, data: DataSet | None, policy: dict[str, Any] | None) -> EnvSpec:
    """The names are the table's, or else those of the saved `policy` that the run begins from."""
    saved, names = EnvSpec.from_json(policy["spec"]) if policy else spec, {}
    for key in ("observation", "action"):
        own, earlier = getattr(data, f"{key}_names", ()), getattr(saved, f"{key}_names")
        if own != earlier and sorted(own) == sorted(earlier):
            raise SettingError(f"data.{key}s", f"must be in the saved policy's order: {', '.join(earlier)}.")
        names[f"{key}_names"] = own or earlier
    return replace(spec, **names) if any(names.values()) else spec


def _read_rules(config: Config, checkpoint: dict[str, Any] | None) -> ReadRules:
    """A resumed run reads its data as it did when it began."""
    saved = checkpoint["training"]["buffer"]["rules"] if checkpoint else None
    return ReadRules(*saved) if saved else ReadRules(config.agent.cls.learns_from_rewards)


def spec_from(data: DataSet, env: EnvConfig) -> EnvSpec:
    """For a new run with no env."""
    spec = data.spec(list(env.action_bounds) if env.action_bounds else None)
    if not data.declared:
        hint = "" if env.action_bounds else " To set that, name the env, or add env.action_bounds=[LOW,HIGH]."
        log.info("According to its data, the policy %s.%s", spec, hint)
    return spec.stacked(env.frame_stack)


def load_data(
    config: Config, data: DataSet, model: Model, online: Any, rule: GoalRule | None, checkpoint: dict[str, Any] | None
) -> tuple[MixedReplay, HeldOut | None]:
    """Returns the replay to learn from, and any of held-out episodes. A new run's normaliser is fitted to the first."""
    total, is_new = int(data.lengths.sum()), not checkpoint
    data.report()
    sample = StepSample(model, total) if holds_out(config) else None
    reader = BlockReader(data, model.spec, config.env.frame_stack, model.has_masks, config.data.clip_actions)
    reader.action_limit = model.window.limit if model.window else None
    if model.has_masks and not data.has_masks:
        log.warning("%s has no action_masks, and the env has masks. In the data, every action counts as legal.", KEY)
    buffers = [_data_buffer(config, model, total, rule, is_held_out=False)]
    if holds_out(config):
        buffers.append(_data_buffer(config, model, total, None, is_held_out=True))
    normalizer, statistics, rewards = model.normalizer, model.state["normalizer"], [np.inf, -np.inf]
    with ProgressDisplay() as display:
        loaded = 0
        for block, is_held_out in reader.blocks(holds_out(config)):
            buffers[is_held_out].add_logged(block)
            if sample:
                sample.add(block, is_held_out)
            if not is_held_out:
                rewards = [min(rewards[0], float(block.rewards.min())), max(rewards[1], float(block.rewards.max()))]
            if is_new and not is_held_out:
                seen = model.history and newest_steps(buffers[0].ring, model.history, np.array([block.length]))
                normalizer.observe_states(statistics, seen or block)
                normalizer.observe_rewards(statistics, block, model.agent.gamma, buffers[0].reward_clip)
            before, loaded = loaded, loaded + block.length
            if not before or before // _STEPS_BETWEEN_REPORTS < loaded // _STEPS_BETWEEN_REPORTS:
                display.show(loaded, total, "transitions", {})
    normalizer.running_returns = np.zeros(0)
    if rule and not rule.fits_logs and config.is_offline:
        rule.give_up("the env's reward reads info, logs hold none, and the run takes no steps of its own.")
    if not buffers[0].can_sample:
        raise SettingError(KEY, "it has no step whose next observation is known. Add next_observations.")
    priorities = checkpoint["training"]["buffer"]["data"]["leaves"] if checkpoint and config.data.reward else ()
    if len(priorities) not in (0, buffers[0].ring.filled):
        problem = "gives rewards for other rows than when the run began, so the saved priorities do not fit."
        raise SettingError("data.reward", f"{problem} Put the old function back, or start a new run.")
    if is_new:
        reader.audit(model.agent.learns_from_rewards)
    held_out = HeldOut(buffers[1], sample.support(model)) if sample and buffers[1].can_sample else None
    if is_new and held_out and held_out.support:
        warn_if_unexplored(held_out.support.unexplained)
    aside = f", of which {len(held_out.buffer):,} are held out" if held_out else ""
    log.debug("Data: %s in %s%s.", counted(loaded, "transition"), counted(len(data.lengths), "episode"), aside)
    if (share := config.data.share) is None:
        # A small data set that filled half of every batch would soon be overfitted.
        share = min(max(total / config.budget.nominal_length, _LEAST_SHARE), _MOST_SHARE)
    if online is not None:
        log.debug("The data keeps %.0f%% of each batch (data.share).", 100 * share)
    return MixedReplay(buffers[0], online, share, rewards, _read_rules(config, checkpoint)), held_out
