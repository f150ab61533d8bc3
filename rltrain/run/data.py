"""The `data` section: checking it, and loading its source into replay."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.config.components import Node, clean, factory, target_of
from rltrain.datasets.blocks import BlockMaker
from rltrain.datasets.checks import StepChecker, check_same_spaces
from rltrain.datasets.pieces import KEY, DataSet, Piece
from rltrain.datasets.sources import hash_of_source, locate_source, open_data_set
from rltrain.datasets.table import REVISION, Purpose
from rltrain.learning.agent import Agent
from rltrain.learning.model import Model
from rltrain.logs.progress import ProgressDisplay
from rltrain.policy.models import has_memory
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.goals import GoalRule
from rltrain.replay.mixed import MixedReplay
from rltrain.run.hindsight import replay_node
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.budget import has_env, is_offline
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

_OFFLINE_UPDATES = 50_000
_HELD_OUT_EVERY = 10
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.5
_STEPS_BETWEEN_SHOWS = 20_000
_BUILT_IN_KEYS = ("per", "n_step", "reward_clip", "min_priority", "priority", "hindsight")


def validate_data(config: Node, agent: type[Agent], typed_keys: Collection[str]) -> None:
    """Fills in the source's full path, its hash, and the number of updates."""
    data, name = config["data"], agent.__name__
    clean("data", data)
    if data["source"] is None:
        for key in ("updates", "share", "clip_actions"):
            if data.get(key) or (key == "share" and data[key] is not None):
                raise SettingError(f"data.{key}", f"is unused without {KEY}.")
        if agent.suits_offline:
            raise SettingError(KEY, f"{name} learns from a data set. Add {KEY}=FILE.npz, or a Minari id or folder.")
        if is_offline(config):
            raise SettingError("trainer.total_steps", f"must be at least 1, unless there is a {KEY} to learn from.")
        return
    if agent.is_on_policy:
        raise SettingError(KEY, f"{name} learns only from its own steps. Use agent=auto, iql or bc.")
    if has_memory(config["network"]):
        raise SettingError(KEY, "does not work with network.memory, whose states no data set has. Try env.frame_stack.")
    if data["updates"] is None:
        data["updates"] = _OFFLINE_UPDATES if is_offline(config) or agent.suits_offline else 0
    if is_offline(config):
        _validate_offline(config, agent, typed_keys)
    elif not has_env(config):
        raise SettingError("trainer.total_steps", "must be 0, since no env is named. data.updates is the run's length.")
    elif not agent.learns_from_rewards:
        raise SettingError(
            "trainer.total_steps", f"must be 0: {name} would only copy itself. data.updates is the run's length."
        )
    data["source"] = str(path := locate_source(data["source"]))
    if data.get("hash") not in (None, found := hash_of_source(path)):
        raise SettingError(KEY, f"{path} has changed since this run began. Put the old data back, or start a new run.")
    data["hash"] = found


def _validate_offline(config: Node, agent: type[Agent], typed_keys: Collection[str]) -> None:
    trainer = config["trainer"]
    if not config["data"]["updates"]:
        raise SettingError("data.updates", "must be at least 1, since trainer.total_steps is 0.")
    if not agent.suits_offline and "agent" not in typed_keys and not has_env(config):
        raise SettingError("agent", "with no env, name one that learns from data alone: agent=iql, or agent=bc.")
    if not agent.suits_offline:
        log.warning(
            "With no env steps, %s may come to trust actions that the data never shows. agent=iql does not.",
            agent.__name__,
        )
    for name in ("stop_at_return", "eval_video"):
        if not has_env(config) and trainer[name] not in (None, False):
            raise SettingError(f"trainer.{name}", "is unused, since no env is named.")


def holds_out(config: Node) -> bool:
    """Whether the run has nothing else to judge itself by."""
    return is_offline(config) and not (has_env(config) and config["trainer"]["eval_episodes"])


@dataclass(frozen=True)
class Logs:
    data: DataSet
    purpose: Purpose
    saved_spec: EnvSpec | None
    """That of the checkpoint, in a resumed run."""

    @property
    def has_masks(self) -> bool:
        return self.data.has_masks


def open_data(config: Node, env: EnvSpec | None, checkpoint: dict[str, Any] | None = None) -> Logs | None:
    if (source := config["data"]["source"]) is None:
        return None
    revision = checkpoint["training"]["buffer"].get("revision", 1) if checkpoint else REVISION
    purpose, section = Purpose(target_of("agent", config["agent"]).learns_from_rewards, revision), config["env"]
    data = open_data_set(Path(source), section.get("drop_keys", ()), purpose)
    if not data.lengths.sum():
        raise SettingError(KEY, f"{source} has no steps.")
    if env and env.is_game:
        raise SettingError(KEY, "does not work with two-player games.")
    if data.is_shuffled and section.get("frame_stack", 1) > 1:
        raise SettingError("env.frame_stack", f"needs the steps in order, and the rows of {source} are shuffled.")
    limit = section.get("max_episode_steps") or getattr(
        gym.registry.get(section.get("id") or ""), "max_episode_steps", None
    )
    if limit and data.lengths.max() > limit and not (data.declared or data.is_shuffled):
        log.warning(
            "%s has an episode of %d steps, and the env's time limit is %d. If it holds several, flag their ends in timeouts.",
            KEY, data.lengths.max(), limit,
        )  # fmt: skip
    if env and data.declared:
        check_same_spaces(data.declared, env, section.get("frame_stack", 1), bool(section.get("action_bounds")))
    return Logs(data, purpose, EnvSpec.from_json(checkpoint["policy"]["spec"]) if checkpoint else None)


def spec_from(logs: Logs, env: Node) -> EnvSpec:
    """For a run with no env."""
    if logs.saved_spec:
        return logs.saved_spec
    spec = logs.data.spec(env["action_bounds"])
    if not logs.data.declared:
        hint = "" if env["action_bounds"] else " To set that, name the env, or add env.action_bounds=[LOW,HIGH]."
        log.info("Going by its data, the policy %s.%s", spec, hint)
    return spec.stacked(env["frame_stack"])


def load_data(
    config: Node, logs: Logs, model: Model, online: Any, rule: GoalRule | None, is_new: bool
) -> tuple[MixedReplay, ReplayBuffer | None]:
    """The replay to learn from, and with no env, one of held-out episodes. A new run's normaliser sees the first."""
    data, stack = logs.data, config["env"].get("frame_stack", 1)
    checker = StepChecker(model.spec.unstacked(stack), model.has_masks, config["data"].get("clip_actions", False))
    total, maker = int(data.lengths.sum()), BlockMaker(model.spec, stack)
    if model.has_masks and not data.has_masks:
        log.warning("%s has no action masks, and the env has. In the data, every action counts as legal.", KEY)
    buffers = [
        _new_buffer(config, model, total, rule, is_held_out) for is_held_out in (False, True)[: 1 + holds_out(config)]
    ]
    normalizer, statistics, rewards = model.normalizer, model.state["normalizer"], [np.inf, -np.inf]
    with ProgressDisplay() as display:
        loaded, hold_out = 0, _HoldOut(data.lengths)
        for piece in data.pieces():
            columns, is_held_out = checker.columns_of(piece), np.zeros(len(piece.rows), np.bool_)
            if len(buffers) > 1:
                is_held_out, is_cut = hold_out.of(piece)
                columns["truncated"] = columns["truncated"] | is_cut
            for block, is_aside in maker.blocks_of(columns, is_held_out):
                buffers[is_aside].add_stretch(block)
                if not is_aside:
                    rewards = [min(rewards[0], float(block.rewards.min())), max(rewards[1], float(block.rewards.max()))]
                if is_new and not is_aside:
                    normalizer.observe_states(statistics, block)
                    normalizer.observe_rewards(statistics, block, model.agent.gamma, buffers[0].reward_clip)
            before, loaded = loaded, loaded + len(piece.rows)
            if not before or before // _STEPS_BETWEEN_SHOWS < loaded // _STEPS_BETWEEN_SHOWS:
                display.show(loaded, total, "transitions", {})
    normalizer.running_returns = np.zeros(0)
    if not buffers[0].can_sample:
        raise SettingError(KEY, "it has no step whose next observation is known. Add next_observations.")
    if is_new:
        checker.audit(len(data.lengths), model.agent.learns_from_rewards)
    held_out = buffers[1] if len(buffers) > 1 and buffers[1].can_sample else None
    aside = f", of which {len(held_out):,} are held out" if held_out else ""
    log.debug("Data: %s transitions in %s episodes%s.", f"{loaded:,}", f"{len(data.lengths):,}", aside)
    if (share := config["data"]["share"]) is None:
        # A few steps that fill half of every batch are soon learned by heart, noise and all.
        share = min(max(total / config["trainer"]["schedule_steps"], _LEAST_SHARE), _MOST_SHARE)
    if online is not None:
        log.debug("The data keeps %.0f%% of each batch (data.share).", 100 * share)
    return MixedReplay(buffers[0], online, share, rewards, logs.purpose.revision), held_out


def _new_buffer(config: Node, model: Model, capacity: int, rule: GoalRule | None, is_held_out: bool) -> ReplayBuffer:
    """A built-in one, whatever class the run's own is. Memory that is never written costs nothing."""
    keys = ("n_step", "reward_clip") if is_held_out else _BUILT_IN_KEYS
    node = {"_target_": "rltrain.ReplayBuffer"} | {
        key: config["buffer"][key] for key in keys if key in config["buffer"]
    }
    node, extra = replay_node(node, rule)
    try:
        buffer: ReplayBuffer = factory("buffer", node)(
            model.spec.observation_space,
            model.spec.agent_action_space,
            capacity=max(capacity, node.get("n_step", 1)),
            seed=derive_seed(config["seed"], "data"),
            gamma=model.agent.gamma,
            frame_stack=config["env"].get("frame_stack", 1),
            **extra,
        )
    except SettingError as error:
        if error.key != "buffer.capacity":
            raise
        raise SettingError(
            KEY, f"its {capacity:,} steps do not fit: {error.problem.partition('. Lower')[0]}."
        ) from None
    return buffer


class _HoldOut:
    """Every tenth episode, counting back from the last. If that is over a quarter of the steps, the last tenth of them."""

    def __init__(self, lengths: Array) -> None:
        total = int(lengths.sum())
        self._is_chosen = np.arange(len(lengths))[::-1] % _HELD_OUT_EVERY == 0
        self._border = None if lengths[self._is_chosen].sum() <= total / 4 else total - total // _HELD_OUT_EVERY

    def of(self, piece: Piece) -> tuple[Array, Array]:
        """Which rows are held out, and which end an episode early because the next is."""
        if self._border is None:
            return self._is_chosen[piece.episodes], np.zeros(len(piece.rows), np.bool_)
        return piece.rows >= self._border, piece.rows == self._border - 1
