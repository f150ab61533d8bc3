"""Scores a saved run."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.base.budget import has_env
from rltrain.base.errors import SettingError
from rltrain.base.overrides import typed_values
from rltrain.build.baselines import build_baseline
from rltrain.build.evaluators import build_camera, evaluation_envs
from rltrain.build.opponents import settled_name
from rltrain.build.validation import validate_env
from rltrain.compile.executor import Executor
from rltrain.config.components import Node
from rltrain.config.resumed import overridden
from rltrain.policy.loading import read_policy
from rltrain.policy.models import restore_model
from rltrain.report.statistics import mean_interval
from rltrain.storage.folder import RunFolder
from rltrain.system.files import replacing
from rltrain.training.evaluation import Evaluator, ModelPlayer

_EPISODES_IF_THE_RUN_HAD_NONE = 10


@dataclass(frozen=True, kw_only=True)
class Request:
    """`None` stands for what the run itself had."""

    overrides: Sequence[str]
    episodes: int | None
    seed: int | None
    best: bool
    stochastic: bool | None
    opponent: str | None
    baseline: str | None
    video: Path | None


def evaluate(folder: RunFolder, request: Request) -> dict[str, Any]:
    config, policy = saved_run(folder, request.overrides, request.best)
    model, trainer = restore_model(policy), config["trainer"]
    torch.set_num_threads(trainer["threads"])
    if request.opponent and not model.spec.is_game:
        raise SettingError("--opponent", "is unused, since this run's env is no two-player game.")
    trainer["eval_opponent"] = settled_name(request.opponent or trainer["eval_opponent"])
    executor, seed = Executor("traced"), config["seed"] if request.seed is None else request.seed
    stochastic = trainer["eval_stochastic"] if request.stochastic is None else request.stochastic
    episodes = request.episodes or trainer["eval_episodes"] or _EPISODES_IF_THE_RUN_HAD_NONE
    if request.video:
        # Its env is closed again before any other is built, since there may be only one to be had.
        with contextlib.ExitStack() as cleanup:
            gif = build_camera(config, model, executor, cleanup, seed, "--video").film()
        with replacing(request.video) as file:
            file.write(gif)
    with contextlib.ExitStack() as cleanup:
        envs = evaluation_envs(config, model, episodes, seed, cleanup)
        stack = config["env"].get("frame_stack", 1)
        baseline = request.baseline and build_baseline(request.baseline, model.spec, envs.num_envs, stack, seed)
        evaluator = Evaluator(envs, episodes, trainer["eval_max_steps"])
        player = ModelPlayer(model, envs.num_envs, executor, seed, stochastic)
        scores = (evaluator.evaluate(player.at(policy["progress"])) or {}) | {"env_steps": policy["env_steps"]}
        scores |= {} if policy["env_steps"] else {"updates": policy.get("updates", 0)}
        if baseline:
            ours = np.array([episode.score for episode in evaluator.episodes])
            scores["baseline"] = {"name": request.baseline} | (evaluator.evaluate(lambda _: baseline) or {})
            differences = ours - [episode.score for episode in evaluator.episodes]
            low, high = mean_interval(differences) if episodes > 1 else (None, None)
            scores["difference"] = {"mean": float(differences.mean()), "ci_low": low, "ci_high": high}
    return scores | {"stochastic": stochastic} | ({"opponent": trainer["eval_opponent"]} if model.spec.is_game else {})


def saved_run(folder: RunFolder, overrides: Sequence[str], best: bool) -> tuple[Node, dict[str, Any]]:
    """Its config, with an env that its policy can act in, and that policy."""
    saved, policy = folder.config(), read_policy(folder.path, best)
    config = _with_overrides(saved, overrides)
    if not has_env(config):
        raise SettingError("env.id", "this run had no env. Name one, as in env.id=my_env:MyEnv.")
    if not has_env(saved) and config["env"]["frame_stack"] == 1:
        wrapper = {"_target_": "rltrain.envs.data_spaces.AsInData", "_partial_": True, "spec": policy["spec"]}
        config["env"]["wrappers"].append(wrapper | {"dropped_keys": config["env"]["drop_keys"]})
        config["env"]["drop_keys"] = []
    return config, policy


def _with_overrides(config: Node, overrides: Sequence[str]) -> Node:
    keys = list(typed_values(overrides))
    if others := [key for key in keys if not key.startswith("env.")]:
        raise SettingError(others[0], "rltrain eval and record take only env.KEY=VALUE. See their --help.")
    if not keys:
        return config
    config = overridden(config, list(overrides))
    # What is typed here wins over what the run laid over its kwargs.
    for key in keys:
        if key.startswith("env.kwargs.") and key.replace("kwargs", "eval_kwargs", 1) not in keys:
            (config["env"].get("eval_kwargs") or {}).pop(key.split(".")[2], None)
    validate_env(config["env"])
    return config
