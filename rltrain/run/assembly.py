"""Builds a run's parts from its validated config, and restores them from its checkpoint."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rltrain.config.components import Node, factory, target_of
from rltrain.config.secrets import comparison_tags
from rltrain.inspection.digests import changed_names
from rltrain.learning.model import Model
from rltrain.policy.models import (
    build_model,
    check_layout,
    describe_built,
    describe_model,
    load_weights,
)
from rltrain.replay.goals import GoalRule
from rltrain.run.data import Logs, holds_out, load_data, open_data, spec_from
from rltrain.run.derived import derive
from rltrain.run.env_fit import check_fits_env
from rltrain.run.evaluators import build_camera, build_filmed_core, build_scorer
from rltrain.run.hindsight import announce_hindsight, build_goal_rule
from rltrain.run.initial_weights import initial_policy, load_initial_weights, warn_of_other_settings
from rltrain.run.loggers import build_loggers, logger_nodes
from rltrain.run.opponents import build_opponent
from rltrain.run.optimizer import use_optimizer
from rltrain.run.placement import LearnerClass, build_buffer, build_executor, check_device, check_memory_fits
from rltrain.run.samplers import on_ray, seed_for_training, start_sampler
from rltrain.run.sizes import check_sizes
from rltrain.run.sources import build_source, check_source, connect_source
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.direct import DirectSampler
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.checkpoints import CheckpointWriter
from rltrain.storage.folder import RunFolder
from rltrain.training.evaluation import own_randomness
from rltrain.training.held_out import HeldOutScorer
from rltrain.training.learners import ReplayLearner
from rltrain.training.loop import Record, Trainer
from rltrain.training.rounds import Rounds
from rltrain.training.time_limit import TimeLimitDiscount
from rltrain.training.video import draw
from rltrain.utils.budget import has_env, is_offline, position_of
from rltrain.utils.errors import CheckpointError, EnvError, SettingError
from rltrain.utils.seeding import derive_seed

log = logging.getLogger(__name__)


def dry_run(config: Node, runs_here: bool) -> None:
    """Raises what would refuse this run. An env's failure to reset is left for the run to meet and to log.

    A run for another machine checks its device and its memory there, and an env that cannot be built here.
    """
    config, initial = copy.deepcopy(config), initial_policy(config)
    if runs_here:
        check_device(config["device"])
    try:
        with contextlib.ExitStack() as cleanup:
            parts = _build_first_parts(config, cleanup, initial, None, on_cpu=True)
            model = parts.model
            try:
                check_sizes(config, model)
            except SettingError:
                if runs_here:
                    raise
            else:
                _build_own_buffer(config, parts, may_use_device=False)
            if initial:
                load_initial_weights(model, initial)
    except EnvError:
        pass
    except SettingError as error:
        is_the_envs_own = error.key == "env.id" and isinstance(error.__cause__, Exception | SystemExit)
        if runs_here or not is_the_envs_own or isinstance(error.__cause__, TypeError | ImportError | SyntaxError):
            raise
        log.warning("Each job will check itself, since on this machine %s", error.problem)


def build_trainer(
    config: Node,
    folder: RunFolder,
    checkpoint: dict[str, Any] | None,
    cleanup: contextlib.ExitStack,
    accept: Callable[[DirectSamplerCore | None], None],
    sweep_values: dict[str, str],
    code: dict[str, str],
) -> Trainer:
    """`accept` is called once no setting is left to refuse, before the folder is touched or anything is compiled.

    `code` is the hash of each of the user's files.
    """
    check_device(config["device"])
    policy = checkpoint["policy"] if checkpoint else initial_policy(config)
    parts = _build_first_parts(config, cleanup, policy, checkpoint)
    model, core = parts.model, parts.sampler.core if parts.sampler else None
    check_sizes(config, model)
    seed, settings = config["seed"], factory("trainer", config["trainer"])()
    buffer, learner_class = _build_own_buffer(config, parts, may_use_device=True)
    description = describe_built(config, model, core.traits.wrappers if core else ())
    if checkpoint:
        reasons = _load_saved_weights(model, checkpoint["policy"])
    elif policy:
        load_initial_weights(model, policy)
        warn_of_other_settings(policy, description)
    held_out = None
    if parts.data:
        buffer, held_out = load_data(config, parts.data, model, buffer, parts.goal_rule, is_new=not checkpoint)
    scorer_for = (
        build_scorer(config, model, core, cleanup)
        if core and not holds_out(config)
        else functools.partial(HeldOutScorer, held_out, model)
    )
    connect_source(config)
    accept(core)

    executor = build_executor(config, model, cleanup)
    generators = {name: np.random.default_rng(derive_seed(seed, name)) for name in ("acting", "learning")}
    source = build_source(config, parts.sampler, model, executor, generators["acting"], cleanup)
    learner = learner_class(buffer, model, executor, generators["learning"], settings)
    adapts_gamma = model.agent.follows_time_limit and hasattr(buffer, "gamma")
    discount = TimeLimitDiscount(model.agent.gamma, learner.set_gamma) if adapts_gamma else None
    score, data_updates = core.score if core else "inner", config["data"]["updates"] or 0
    rounds = Rounds(settings, source, learner, model, generators, score, data_updates, discount)
    scorer = scorer_for(executor)
    variables = {f"the environment variable {name}": tag for name, tag in comparison_tags(config["env"]).items()}
    record = Record(executor.ready(), model.agent.revision, code | variables)
    if checkpoint:
        record = _restore(rounds, checkpoint, record, reasons)
    announce_hindsight(config, parts.goal_rule)
    loggers = build_loggers(config, folder, record.logged_step, sweep_values, cleanup)
    camera = None
    if settings.eval_video:
        with own_randomness(seed):
            camera = build_camera(config, model, executor, cleanup, seed, "trainer.eval_video")
    writer = CheckpointWriter(folder.checkpoints, config, description)
    return Trainer(rounds, scorer, folder, loggers, record, writer, camera)


@dataclass(frozen=True)
class _FirstParts:
    sampler: DirectSampler | None
    data: Logs | None
    goal_rule: GoalRule | None
    model: Model


def _build_first_parts(
    config: Node,
    cleanup: contextlib.ExitStack,
    policy: dict[str, Any] | None,
    checkpoint: dict[str, Any] | None,
    on_cpu: bool = False,
) -> _FirstParts:
    """`policy` is the saved one whose weights the model will get."""
    seed, trainer, is_new = config["seed"], config["trainer"], not checkpoint
    sampler = _start_envs(config, cleanup, is_new) if has_env(config) else None
    # After the envs, which may have set it for themselves.
    torch.set_num_threads(trainer["threads"])
    core = sampler.core if sampler else None
    data = open_data(config, core.spec if core else None, checkpoint)
    if core:
        spec, has_masks = core.spec, core.has_masks
    else:
        assert data
        seed_for_training(seed)
        check_fits_env(config, spec := spec_from(data, config["env"]))
        has_masks = data.has_masks
    # A resumed run has shown that it can do with what it has.
    is_hindsight_optional = config["buffer"].get("hindsight") == "auto" or not is_new
    derive(config, spec=spec)
    check_memory_fits(config, spec)
    goal_rule = build_goal_rule(config, core, is_hindsight_optional)
    torch.manual_seed(derive_seed(seed, "weights"))
    device = torch.device("cpu" if on_cpu else config["device"])
    model = build_model(describe_model(config, spec, has_masks), spec, device, policy)
    if goal_rule:
        model.normalizer.swaps_goals = True
    if spec.is_game and trainer["opponent"] == "self":
        model.agent.check_self_play()
    use_optimizer(config["optimizer"], model)
    check_source(config, model)
    return _FirstParts(sampler, data, goal_rule, model)


def _build_own_buffer(config: Node, parts: _FirstParts, may_use_device: bool) -> tuple[Any, LearnerClass]:
    """For the steps that the run takes itself. An offline run has none."""
    if parts.sampler is None or is_offline(config):
        return None, ReplayLearner
    memory_size = parts.model.recall.size if parts.model.recall else 0
    return build_buffer(config, parts.sampler.core, memory_size, may_use_device, parts.goal_rule)


def _start_envs(config: Node, cleanup: contextlib.ExitStack, is_new: bool) -> DirectSampler:
    seed, trainer = config["seed"], config["trainer"]
    sampler = start_sampler(config, cleanup, first_index=config["sampler"]["num_envs"] if on_ray(config) else 0)
    core = sampler.core
    if problem := core.traits.unsaved_normalizer:
        if is_new:
            raise SettingError("env.wrappers", f"{problem} in its place.")
        log.warning("%s in a new run.", problem)
    if core.spec.is_game:
        # Built here too, so that a wrong one is refused before the folder is touched.
        build_opponent("trainer.eval_opponent", trainer["eval_opponent"], core)
    if trainer["eval_video"]:
        if not any(hasattr(target_of(*pair), "log_gif") for pair in logger_nodes(config["logger"]).items()):
            raise SettingError("trainer.eval_video", "is unused, since the logger has no log_gif method.")
        with contextlib.ExitStack() as trial, own_randomness(seed):
            draw(build_filmed_core(config, trial, seed, "trainer.eval_video"), "trainer.eval_video")
    return sampler


def _load_saved_weights(model: Model, policy: dict[str, Any]) -> list[str]:
    """Returns any reasons why the resume is not exact."""
    if policy["has_masks"] != model.has_masks:
        raise CheckpointError("The env has gained or lost its action masks since this run was saved.")
    check_layout(EnvSpec.from_json(policy["spec"]), model.spec, "The saved run")
    return [] if load_weights(model, policy) else ["the network's layers are in another order"]


def _restore(rounds: Rounds, checkpoint: dict[str, Any], fresh: Record, reasons: list[str]) -> Record:
    record = Record(**checkpoint["record"])
    reasons = reasons + rounds.load_state_dict(checkpoint["training"])
    log.info("Resuming from %s.", position_of(checkpoint["policy"]))
    # Checkpoints of formats 1 and 2 do not name the processor that the compiler built for.
    if record.execution not in (fresh.execution, fresh.execution.partition(" (target ")[0]):
        reasons.append(f"updates ran {record.execution}, and now run {fresh.execution}")
    if record.agent_revision != fresh.agent_revision:
        reasons.append(f"{type(rounds.model.agent).__name__}'s update has changed since the run was saved")
    if record.unsaved is not None and (names := changed_names(record.unsaved, rounds.model.python_state())):
        reasons.append(f"{', '.join(names[:3])} is kept outside the agent's state, and was not saved")
    if edited := [name for name, digest in fresh.code.items() if record.code.get(name, digest) != digest]:
        reasons.append(f"{', '.join(edited)} has changed since the run was saved")
    record.code = fresh.code
    rounds.learner.executor.load_state_dict(checkpoint["training"].get("checks"), is_exact=not reasons)
    if reasons:
        log.warning("The resume is not exact: %s.", "; ".join(reasons))
        record.resume_exact, record.execution, record.agent_revision = False, fresh.execution, fresh.agent_revision
    return record
