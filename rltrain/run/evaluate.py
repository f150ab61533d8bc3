"""Scores a saved run."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rltrain.backends.executor import Executor
from rltrain.config.parsing import opponent_name, parse_env
from rltrain.config.resumed import overridden
from rltrain.config.schema import Config
from rltrain.config.secrets import revealed, warn_of_changed_variables
from rltrain.policy.loading import read_policy
from rltrain.policy.models import restore_model
from rltrain.run.baselines import build_baseline, is_random
from rltrain.run.evaluators import EvaluationPlan, build_camera, step_limit
from rltrain.run.fresh_process import in_fresh_process
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.folder import RunFolder
from rltrain.system.files import replacing
from rltrain.training.evaluation import Evaluator, ModelPlayer, play_in_turn
from rltrain.training.played import Played, difference
from rltrain.training.step_limit import StepLimit
from rltrain.utils.budget import has_env
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values
from rltrain.utils.trees import merged

log = logging.getLogger(__name__)

_EPISODES_IF_THE_RUN_HAD_NONE = 10
# Played in turn, each step costs a whole batch. Beyond this size, matching the last bits of a score is not worth that.
_LARGEST_PADDED_BATCH = 16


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
    config, policy = saved_run(folder, request.overrides, request.best, for_evaluation=True)
    spec, trainer = EnvSpec.from_json(policy["spec"]), config.trainer
    torch.set_num_threads(trainer.threads)
    if request.opponent and not spec.is_game:
        raise SettingError("--opponent", "is unused, since this run's env is no two-player game.")
    opponent = opponent_name(request.opponent or trainer.eval_opponent)
    config = config.updated({"trainer.eval_opponent": opponent})
    seed = config.seed if request.seed is None else request.seed
    stochastic = trainer.eval_stochastic if request.stochastic is None else request.stochastic
    episodes = request.episodes or trainer.eval_episodes or _EPISODES_IF_THE_RUN_HAD_NONE
    if request.baseline:
        scores = _compare(config, policy, request.baseline, episodes, seed, stochastic)
    else:
        scores = _score(config, policy, episodes, seed, stochastic)
    if request.video:
        # Last, so that its episode cannot change a score through state that envs share.
        with contextlib.ExitStack() as cleanup:
            gif = build_camera(config, restore_model(policy), Executor("traced"), cleanup, seed, "--video").record()
        with replacing(request.video) as file:
            file.write(gif)
    scores |= {"env_steps": policy["env_steps"]} | (
        {} if policy["env_steps"] else {"updates": policy.get("updates", 0)}
    )
    return scores | {"stochastic": stochastic} | ({"opponent": opponent} if spec.is_game else {})


def _score(config: Config, policy: dict[str, Any], episodes: int, seed: int, stochastic: bool) -> dict[str, Any]:
    model = restore_model(policy)
    with contextlib.ExitStack() as cleanup:
        envs = EvaluationPlan(config, episodes, seed, model.spec).in_lockstep(cleanup)
        player = ModelPlayer(model, envs.num_envs, Executor("traced"), seed, stochastic)
        played = Evaluator(envs, player.at, episodes, step_limit(config)).play(policy["progress"])
    assert played
    played.warn_of_copies(even_if_unsure=True)
    played.warn_of_cuts()
    return played.figures


def _compare(
    config: Config, policy: dict[str, Any], name: str, episodes: int, seed: int, stochastic: bool
) -> dict[str, Any]:
    """Each plays in a process where no env has run yet, since envs may keep state in their class or their module.

    The baseline goes first, and its process has ended before this one builds an env: there may be only one to be had.
    """
    limit = step_limit(config)

    def play_both() -> tuple[Played, Played]:
        job = functools.partial(_play_baseline, config, policy["spec"], name, episodes, seed, limit)
        theirs, model = in_fresh_process(job, f"the baseline {name}"), restore_model(policy)
        plan = EvaluationPlan(config, episodes, seed, model.spec)
        batch_size = plan.num_envs if plan.num_envs <= _LARGEST_PADDED_BATCH else 1
        player = ModelPlayer(model, batch_size, Executor("traced"), seed, stochastic)
        return play_in_turn(plan, player.at(policy["progress"]), episodes, limit), theirs

    ours, theirs = limit.retrying(play_both)
    gap = difference(ours, theirs, is_sampled=stochastic or is_random(name))
    if "distinct_episodes" in gap:
        (ours if ours.copies else theirs).warn_of_copies(even_if_unsure=True)
    if not ours.warn_of_cuts():
        theirs.warn_of_cuts()
    return ours.figures | {"baseline": {"name": name} | theirs.figures, "difference": gap}


def _play_baseline(
    config: Config, spec: dict[str, Any], name: str, episodes: int, seed: int, limit: StepLimit
) -> Played:
    torch.set_num_threads(config.trainer.threads)
    plan = EvaluationPlan(config, episodes, seed, EnvSpec.from_json(spec))
    return play_in_turn(plan, build_baseline(name, config, seed), episodes, limit)


def saved_run(
    folder: RunFolder, overrides: Sequence[str], best: bool, for_evaluation: bool = False
) -> tuple[Config, dict[str, Any]]:
    """Its config, with an env that its policy can act in, and that policy."""
    saved, policy = folder.config(), read_policy(folder.path, best)
    config = _with_overrides(saved, overrides, for_evaluation)
    revealed({"env": config.env.to_dict()})
    warn_of_changed_variables(config.env.to_dict(), folder.summary().get("provenance", {}))
    if not config.has_env:
        raise SettingError("env.id", "this run had no env. Name one, as in env.id=my_env:MyEnv.")
    if not has_env(saved) and config.env.frame_stack == 1:
        wrapper = {"_target_": "rltrain.envs.data_spaces.AsInData", "_partial_": True, "spec": policy["spec"]}
        wrappers = [*config.env.wrappers, wrapper | {"dropped_keys": config.env.drop_keys}]
        config = config.updated({"env.wrappers": wrappers, "env.drop_keys": []})
    return config, policy


def _with_overrides(config: dict[str, Any], overrides: Sequence[str], for_evaluation: bool) -> Config:
    keys = list(typed_values(overrides))
    if others := [key for key in keys if not key.startswith(("env.", "trainer.eval_"))]:
        raise SettingError(
            others[0], "rltrain eval and record take only env.* and trainer.eval_* keys. See their --help."
        )
    if "trainer.eval_video" in keys:
        log.warning("trainer.eval_video applies only to training. To record a video, add --video F.gif.")
    if not keys:
        return Config.from_dict(config)
    if for_evaluation and any(key.startswith("env.kwargs") for key in keys):
        # What is typed wins over the run's eval_kwargs, so those are laid over its kwargs first.
        config = overridden(config, [text for text in overrides if text.lstrip("+").startswith("env.eval_kwargs")])
        kwargs, overlay = config["env"].get("kwargs") or {}, config["env"].get("eval_kwargs")
        if overlay:
            config = (
                Config.from_dict(config)
                .updated({"env.kwargs": merged(kwargs, overlay), "env.eval_kwargs": {}})
                .to_dict()
            )
    changed = Config.from_dict(overridden(config, list(overrides)))
    return replace(changed, env=parse_env(changed.env))
