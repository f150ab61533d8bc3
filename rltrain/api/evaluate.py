"""Scores a saved run."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from rltrain.base.errors import SettingError
from rltrain.build.opponents import settled_name
from rltrain.build.samplers import build_camera, build_evaluator
from rltrain.compile.executor import Executor
from rltrain.policy.loading import read_policy
from rltrain.policy.models import restore_model
from rltrain.storage.folder import RunFolder
from rltrain.system.files import replacing


def evaluate(
    folder: RunFolder, episodes: int | None, seed: int | None, best: bool, opponent: str | None, video: Path | None
) -> dict[str, Any]:
    config, policy = folder.config(), read_policy(folder.path, best)
    torch.set_num_threads(config["trainer"]["threads"])
    # The hook steers training alone, so its module need not be at hand.
    config["sampler"]["hook"] = {"_target_": "rltrain.StepsHook"}
    model, trainer = restore_model(policy), config["trainer"]
    if opponent and not model.spec.is_game:
        raise SettingError("--opponent", "is unused, since this run's env is no two-player game.")
    trainer["eval_opponent"] = settled_name(opponent or trainer["eval_opponent"])
    with contextlib.ExitStack() as cleanup:
        executor, seed = Executor("traced"), config["seed"] if seed is None else seed
        if video:
            gif = build_camera(config, model, executor, cleanup, seed, "--video").film()
            with replacing(video) as file:
                file.write(gif)
        evaluator = build_evaluator(config, model, executor, cleanup, episodes or trainer["eval_episodes"], seed)
        scores: dict[str, Any] = (evaluator.evaluate() or {}) | {"env_steps": policy["env_steps"]}
    return scores | ({"opponent": trainer["eval_opponent"]} if model.spec.is_game else {})
