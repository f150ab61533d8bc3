"""Writes a saved policy's episodes, or a baseline's, as a CSV table or a Minari data set."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rltrain.backends.executor import Executor
from rltrain.config.components import thawed
from rltrain.config.schema import EnvConfig
from rltrain.config.secrets import variables_in
from rltrain.datasets.minari_format import Episode, check_can_store, id_for, write_episodes
from rltrain.datasets.roles import recorded_header, recorded_rows
from rltrain.logs.progress import ProgressDisplay
from rltrain.policy.models import check_layout, restore_model
from rltrain.run.baselines import build_baseline
from rltrain.run.envs import build_sampler, seed_for_training, step_limit
from rltrain.run.evaluate import Evaluation
from rltrain.sampler.core import DirectSamplerCore
from rltrain.system.files import replacing
from rltrain.training.evaluation import Controller, ModelPlayer
from rltrain.training.step_limit import StepLimit
from rltrain.utils.csv_files import write_csv
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array, tree_map


def record_episodes(run: Evaluation, baseline: str | None, output: Path) -> tuple[int, float]:
    """Plays in a training env. Returns the number of steps, and the mean of the episodes' summed rewards."""
    config, model = run.config, restore_model(run.policy)
    if model.spec.is_game:
        raise SettingError("RUN", "a two-player game cannot be recorded, since a data set has one player's steps.")
    if model.spec.is_team:
        raise SettingError("RUN", "a team cannot be recorded, since a data set has one agent's steps.")
    stack, limit = config.env.frame_stack, step_limit(config)
    frame = model.spec.unstacked(stack)
    if is_table := output.suffix.lower() == ".csv":
        header = recorded_header(frame, model.has_masks)
    else:
        about = {"dataset_id": id_for(output), "algorithm_name": baseline or type(model.agent).__name__}
        check_can_store(frame)
    torch.set_num_threads(config.trainer.threads)
    # Neither training nor evaluation has played these episodes.
    seed_for_training(seed := derive_seed(config.seed, "recording", run.seed))
    rewards: list[Array] = []
    with contextlib.ExitStack() as cleanup:
        # A baseline may be handed the env itself, which must then be in this process.
        core = cleanup.enter_context(build_sampler(config, seed, 1, inline=bool(baseline)).core)
        core.reset_all_envs()
        check_layout(model.spec, core.spec, "The policy")
        if baseline:
            controller = build_baseline(baseline, config, seed)
        else:
            controller = ModelPlayer(model, 1, Executor("traced"), seed, run.stochastic).at(run.policy["progress"])
        display = cleanup.enter_context(ProgressDisplay())

        def episodes() -> Iterator[Episode]:
            for number in range(run.episodes):
                display.show(number, run.episodes, "episodes", {})
                yield (episode := _play(core, controller, limit, stack))
                rewards.append(episode.rewards)

        output.parent.mkdir(parents=True, exist_ok=True)
        if is_table:
            with replacing(output) as file:
                write_csv(file, header, recorded_rows(frame, episodes(), model.has_masks))
        else:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=output.parent)))
            write_episodes(scratch, core.spec.unstacked(stack), episodes(), _gymnasium_spec(config.env), **about)
            output.mkdir(exist_ok=True)
            (scratch / "data").rename(output / "data")
    return sum(map(len, rewards)), float(np.mean([episode.sum() for episode in rewards]))


def _play(core: DirectSamplerCore, controller: Controller, limit: StepLimit, stack: int) -> Episode:
    """One episode, with single frames and the env's own actions."""
    block, given, max_steps = core.block, [], limit.longest(core)
    block.clear()
    while not (has_ended := bool(core.drain_episodes())) and block.length < max_steps:
        given.append(controller(core))
        # An episode that a fault has cut is dropped.
        if block.dropped[block.length - 1, 0]:
            block.clear()
    steps = tree_map(lambda column: column[:, 0].copy(), block.state_dict())
    if not has_ended:
        core.reset_all_envs()
        if not limit.steps:
            limit.assume_endless()
            return _play(core, controller, limit, stack)
    observations, masks = tree_map(
        lambda before, after: np.concatenate([before[:1], after]),
        (steps["states"], steps["masks"]),
        (steps["next_states"], steps["next_masks"]),
    )
    frames = tree_map(lambda stacks: stacks[:, -1], observations) if stack > 1 else observations
    actions, given = core.spec.actions.to_env(steps["actions"]), given[-len(steps["rewards"]) :]
    if given[0] is not None:
        # A baseline's actions reach the env with no rounding or clipping.
        actions = tree_map(lambda own, *rows: np.concatenate(rows).astype(own.dtype), actions, *given)
    return Episode(frames, actions, steps["rewards"].astype(np.float64), masks, bool(steps["terminated"][-1]))


def _gymnasium_spec(env: EnvConfig) -> Any:
    """With it, Minari can build the env again. It is left out unless it describes the env fully, and holds no secret."""
    name = str(env.id).rpartition(":")[2]
    is_plain = env.target == "rltrain.GymEnvs" and not any(
        env.get(key) for key in ("wrappers", "drop_keys", "action_bounds")
    )
    if not is_plain or name not in gym.registry or variables_in(env.to_dict()):
        return None
    spec = gym.spec(name)
    spec = replace(
        spec,
        kwargs=spec.kwargs | thawed(env.get("kwargs") or {}),
        max_episode_steps=env.max_episode_steps or spec.max_episode_steps,
    )
    try:
        spec.to_json()
    except (TypeError, ValueError):
        # Its entry point is a callable, or an argument is no JSON value.
        return None
    return spec
