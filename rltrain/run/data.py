"""Opens `data.source`, and loads it into replay."""

import logging
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.config.schema import Config, EnvConfig
from rltrain.datasets.blocks import BlockReader
from rltrain.datasets.dataset import KEY, DataSet
from rltrain.datasets.sources import open_data_set
from rltrain.datasets.spaces import check_same_spaces
from rltrain.datasets.table import ReadRules
from rltrain.learning.model import Model
from rltrain.logs.progress import ProgressDisplay
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.hindsight import GoalRule
from rltrain.replay.mixed import MixedReplay
from rltrain.run.replay import build_data_buffer
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError

log = logging.getLogger(__name__)

_LEAST_SHARE, _MOST_SHARE = 0.1, 0.5
_STEPS_BETWEEN_SHOWS = 20_000


def holds_out(config: Config) -> bool:
    """Whether the run is scored on held-out data, since it has no env to evaluate in."""
    return config.is_offline and not (config.has_env and config.trainer.eval_episodes)


def open_data(config: Config, env: EnvSpec | None, checkpoint: dict[str, Any] | None) -> DataSet | None:
    if (source := config.data.source) is None:
        return None
    section = config.env
    data = open_data_set(Path(source), section.drop_keys, _read_rules(config, checkpoint))
    if not data.lengths.sum():
        raise SettingError(KEY, f"{source} has no steps.")
    if data.is_shuffled and (section.frame_stack > 1 or config.network.has_memory):
        key = "network.memory" if config.network.has_memory else "env.frame_stack"
        raise SettingError(key, f"needs the steps in order, and the rows of {source} are shuffled.")
    limit = section.max_episode_steps or getattr(gym.registry.get(section.id or ""), "max_episode_steps", None)
    if limit and data.lengths.max() > limit and not (data.declared or data.is_shuffled):
        log.warning(
            "%s has an episode of %d steps, and the env's time limit is %d. If it holds several, flag their ends in timeouts.",
            KEY, data.lengths.max(), limit,
        )  # fmt: skip
    if env and data.declared:
        check_same_spaces(data.declared, env, section.frame_stack, bool(section.action_bounds))
    return data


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
) -> tuple[MixedReplay, ReplayBuffer | None]:
    """The replay to learn from, and with no env, one of held-out episodes. A new run's normaliser sees the first."""
    total, is_new = int(data.lengths.sum()), not checkpoint
    reader = BlockReader(data, model.spec, config.env.frame_stack, model.has_masks, config.data.clip_actions)
    if model.has_masks and not data.has_masks:
        log.warning("%s has no action_masks, and the env has masks. In the data, every action counts as legal.", KEY)
    buffers = [
        build_data_buffer(config, model, total, rule, is_held_out)
        for is_held_out in (False, True)[: 1 + holds_out(config)]
    ]
    normalizer, statistics, rewards = model.normalizer, model.state["normalizer"], [np.inf, -np.inf]
    with ProgressDisplay() as display:
        loaded = 0
        for block, is_held_out in reader.blocks(holds_out(config)):
            buffers[is_held_out].add_logged(block)
            if not is_held_out:
                rewards = [min(rewards[0], float(block.rewards.min())), max(rewards[1], float(block.rewards.max()))]
            if is_new and not is_held_out:
                normalizer.observe_states(statistics, block)
                normalizer.observe_rewards(statistics, block, model.agent.gamma, buffers[0].reward_clip)
            before, loaded = loaded, loaded + block.length
            if not before or before // _STEPS_BETWEEN_SHOWS < loaded // _STEPS_BETWEEN_SHOWS:
                display.show(loaded, total, "transitions", {})
    normalizer.running_returns = np.zeros(0)
    if rule and not rule.fits_logs and config.is_offline:
        rule.give_up("the env's reward reads info, logs hold none, and the run takes no steps of its own.")
    if not buffers[0].can_sample:
        raise SettingError(KEY, "it has no step whose next observation is known. Add next_observations.")
    if is_new:
        reader.audit(model.agent.learns_from_rewards)
    held_out = buffers[1] if len(buffers) > 1 and buffers[1].can_sample else None
    aside = f", of which {len(held_out):,} are held out" if held_out else ""
    log.debug("Data: %s transitions in %s episodes%s.", f"{loaded:,}", f"{len(data.lengths):,}", aside)
    if (share := config.data.share) is None:
        # A small data set that filled half of every batch would soon be overfitted.
        share = min(max(total / config.budget.schedule_length, _LEAST_SHARE), _MOST_SHARE)
    if online is not None:
        log.debug("The data keeps %.0f%% of each batch (data.share).", 100 * share)
    return MixedReplay(buffers[0], online, share, rewards, _read_rules(config, checkpoint)), held_out
