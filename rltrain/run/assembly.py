"""Builds a run's parts from its config, and restores them from its checkpoint."""

import contextlib
import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rltrain.config.comparing import settings_of
from rltrain.config.resolving import resolve
from rltrain.config.schema import Config, RaySettings
from rltrain.config.secrets import comparison_tags
from rltrain.datasets.dataset import DataSet
from rltrain.distributed.connection import connect
from rltrain.inspection.digests import changed_names
from rltrain.learning.model import Model
from rltrain.logs.loggers import Logger
from rltrain.logs.trackers import Tracker
from rltrain.policy.models import check_layout, describe_built, load_weights
from rltrain.replay.hindsight import GoalRule, goal_problem
from rltrain.replay.history import TransitionsWithHistory
from rltrain.run.envs import (
    EvaluationPlan,
    build_camera,
    build_opponent,
    build_source,
    open_evaluation_envs,
    seed_for_training,
    start_sampler,
    step_limit,
)
from rltrain.run.history import take_over
from rltrain.run.initial_weights import initial_policy, load_initial_weights, warn_of_other_settings
from rltrain.run.model import build_executor, check_device, check_sizes, new_model
from rltrain.run.new_budget import move_to_budget
from rltrain.run.replay import build_buffer, holds_out, load_data, open_data, spec_from, with_column_names
from rltrain.run.task import VARIABLE
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.direct import DirectSampler
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.folder import RunFolder, config_file_text
from rltrain.training.deadline import Deadline
from rltrain.training.diagnosis import Diagnosis
from rltrain.training.evaluation import BorrowedEnvs, Evaluator, FreshEnvs, ModelPlayer, own_randomness
from rltrain.training.held_out import HeldOut, HeldOutScorer
from rltrain.training.hidden_state import Finding
from rltrain.training.horizon import Horizon
from rltrain.training.learner import Learner
from rltrain.training.limit_evaluation import LimitEvaluator
from rltrain.training.loop import Trainer
from rltrain.training.rounds import Rounds
from rltrain.training.schedule import Schedule
from rltrain.training.scores import Record, Scorer
from rltrain.training.video import draw
from rltrain.utils.budget import position_of
from rltrain.utils.errors import CheckpointError, EnvError, SettingError
from rltrain.utils.seeding import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    """A run's resolved config, and what is built from it before anything is written or compiled."""

    config: Config
    sampler: DirectSampler | None
    core: DirectSamplerCore | None
    data: DataSet | None
    goal_rule: GoalRule | None
    model: Model
    description: dict[str, Any]
    buffer: Any
    held_out: HeldOut | None = None
    evaluation_envs: FreshEnvs | BorrowedEnvs | None = None


def dry_run(requested: Config, runs_here: bool) -> None:
    """Raises what would refuse this run, except an env's failure to reset, which the run itself will log.

    A run for another machine is not refused for this machine's devices or memory, or for an env that cannot start here.
    """
    try:
        with contextlib.ExitStack() as cleanup:
            _open(requested, None, cleanup, is_dry=True, runs_here=runs_here)
    except EnvError:
        pass
    except SettingError as error:
        is_the_envs_own = error.key == "env.id" and isinstance(error.__cause__, Exception | SystemExit)
        if runs_here or not is_the_envs_own or isinstance(error.__cause__, TypeError | ImportError | SyntaxError):
            raise
        log.warning("Each job will check itself, since on this machine %s", error.problem)


def prepare(requested: Config, checkpoint: dict[str, Any] | None, cleanup: contextlib.ExitStack) -> Parts:
    """Once this returns, no setting is left to refuse."""
    run = _open(requested, checkpoint, cleanup)
    config, model, core, buffer, held_out, envs = run.config, run.model, run.core, run.buffer, None, None
    if run.data:
        buffer, held_out = load_data(config, run.data, model, buffer, run.goal_rule, checkpoint)
    if core and config.trainer.eval_episodes:
        envs = open_evaluation_envs(config, model.spec, core, cleanup)
    if isinstance(config.sampler, RaySettings) and not config.is_offline:
        connect("sampler.address", config.sampler.address, config.to_dict())
    return replace(run, buffer=buffer, held_out=held_out, evaluation_envs=envs)


def with_history(run: Parts, finding: Finding) -> Parts:
    """The same envs and replay, with a new model."""
    config = run.config.updated({"network.history": [finding.actions, finding.changes]})
    # Seeding the new weights must leave the run's generator as it was.
    with torch.random.fork_rng(devices=[]):
        model = new_model(config, run.model.spec, run.model.has_masks, config.device, None)
    assert run.core and model.history
    run.buffer.view = TransitionsWithHistory(model.history)
    return replace(run, config=config, model=model, description=describe_built(config, model, run.core.traits.wrappers))


def build_trainer(
    run: Parts,
    folder: RunFolder,
    checkpoint: dict[str, Any] | None,
    cleanup: contextlib.ExitStack,
    sweep_values: dict[str, str],
    code: dict[str, str],
    earlier: Trainer | None = None,
) -> Trainer:
    """`code` is the hash of each of the user's files. `earlier` is a trainer that has found hidden state."""
    config, model, settings = run.config, run.model, run.config.trainer
    executor = build_executor(config, model, cleanup)
    generators = {name: np.random.default_rng(derive_seed(config.seed, name)) for name in ("acting", "learning")}
    source = build_source(config, run.sampler, model, run.description, executor, generators["acting"], cleanup)
    model.agent.chooses_horizon = "agent.gamma" in config.derived
    learner = Learner(run.buffer, model, executor, generators["learning"], settings)
    # Logged and relabelled steps keep the returns that they began with, and a game has no calendar.
    has_plain_replay = hasattr(run.buffer, "set_n_step") and not (run.data or run.goal_rule or model.spec.is_game)
    horizon = Horizon(learner, model.agent, "buffer.n_step" in config.derived and not model.memory, has_plain_replay)
    score = run.core.score if run.core else "inner"
    schedule = Schedule.of(config, source, learner, model.agent.progress_when_extended)
    diagnosis = Diagnosis(model, has_initial_weights=bool(settings.init_from))
    rounds = Rounds(schedule, source, learner, model, diagnosis, generators, score, horizon)
    scorer: Scorer | None = HeldOutScorer(run.held_out, model, executor) if holds_out(config) else None
    if envs := run.evaluation_envs:
        player = ModelPlayer(model, envs.num_envs, executor, config.seed, settings.eval_stochastic)
        scorer = Evaluator(envs, player.at, settings.eval_episodes, step_limit(config))
        if learner.multipliers:
            scorer = LimitEvaluator(scorer, learner.multipliers, schedule, settings.verdict_steps, config.seed)
    variables = {VARIABLE + name: tag for name, tag in comparison_tags(config.env.to_dict()).items()}
    record = Record(executor.ready(), model.agent.revision, code | variables)
    rounds.tests_for_hidden_state = "network.history" in config.derived and not config.network.history
    if checkpoint:
        move_to_budget(config, checkpoint, record.execution)
        record = _restore(rounds, checkpoint, record)
    if earlier:
        take_over(rounds, earlier.rounds)
        record = replace(earlier.record, execution=record.execution)
    # The data and the checkpoint are loaded by now, and either can turn hindsight off.
    if run.goal_rule and run.goal_rule.is_trusted:
        share = 100 * (config.buffer.hindsight or 0)
        log.info(
            "Hindsight is on: %.0f%% of each batch gets a goal that its episode reached (buffer.hindsight).", share
        )
    loggers = earlier.loggers if earlier else _build_loggers(config, folder, record.logged_step, sweep_values, cleanup)
    camera = None
    if settings.eval_video:
        with own_randomness(config.seed):
            camera = build_camera(config, model, executor, cleanup, config.seed, "trainer.eval_video")
    episode_limit = settings.eval_max_steps or config.env.max_episode_steps or (run.core and run.core.traits.time_limit)
    deadline = Deadline(rounds, config, episode_limit or None) if config.budget.max_seconds else None
    if deadline and isinstance(scorer, LimitEvaluator):
        scorer.deadline, deadline.extra_seconds = deadline, scorer.final_seconds
    return Trainer(rounds, scorer, folder, loggers, record, config.to_dict(), run.description, camera, deadline)


def _open(
    requested: Config,
    checkpoint: dict[str, Any] | None,
    cleanup: contextlib.ExitStack,
    is_dry: bool = False,
    runs_here: bool = True,
) -> Parts:
    """Opens the envs and the data, resolves the config by them, and builds the model and an empty buffer."""
    if runs_here:
        check_device(requested.device)
    policy = checkpoint["policy"] if checkpoint else initial_policy(requested)
    sampler = _start_envs(requested, cleanup, is_new=not checkpoint) if requested.has_env else None
    # This comes after the envs are built, since an env may change the number of threads.
    torch.set_num_threads(requested.trainer.threads)
    core = sampler.core if sampler else None
    data = open_data(requested, core.spec if core else None, checkpoint)
    if core:
        spec, has_masks = core.spec, core.has_masks
    else:
        assert data
        seed_for_training(requested.seed)
        spec = EnvSpec.from_json(checkpoint["policy"]["spec"]) if checkpoint else spec_from(data, requested.env)
        has_masks = data.has_masks
    spec = with_column_names(spec, data, policy)
    saved = Config.from_dict(checkpoint["config"]) if checkpoint else None
    problem = goal_problem(core, requested.env.frame_stack) if core and requested.buffer.hindsight else None
    config = resolve(requested, spec, saved, problem)
    rule = None
    if core and config.buffer.hindsight:
        is_optional = bool(saved) or "buffer.hindsight" in config.derived
        rule = GoalRule(
            core.goal_outcomes, config.buffer.hindsight, config.env.frame_stack > 1, is_optional, core.records_info
        )
    elif core:
        core.records_info = False
    model = new_model(config, spec, has_masks, "cpu" if is_dry else config.device, policy)
    buffer = None
    try:
        check_sizes(config, model)
    except SettingError:
        if runs_here:
            raise
    else:
        if not config.is_offline:
            buffer = build_buffer(config, model, rule, may_use_device=not is_dry)
    description = describe_built(config, model, core.traits.wrappers if core else ())
    if core and spec.is_team:
        description["masked_agents"] = list(core.traits.masked_agents)
    if checkpoint:
        checkpoint["inexact"] += _load_saved_weights(model, checkpoint["policy"])
    elif policy:
        load_initial_weights(model, policy)
        if not is_dry:
            warn_of_other_settings(policy, description)
    return Parts(config, sampler, core, data, rule, model, description, buffer)


def _start_envs(config: Config, cleanup: contextlib.ExitStack, is_new: bool) -> DirectSampler:
    count, trainer = config.sampler.num_envs, config.trainer
    # On Ray the actors have the training envs, and the learner has one more, from which it reads the spaces.
    sampler = start_sampler(config, range(count, count + 1) if config.on_ray else range(count), cleanup)
    core = sampler.core
    if problem := core.traits.unsaved_normalizer:
        if is_new:
            raise SettingError("env.wrappers", f"{problem} in its place.")
        log.warning("%s in a new run.", problem)
    if core.spec.is_game:
        # It is built here too, so that a wrong one is refused before the folder is touched.
        build_opponent("trainer.eval_opponent", trainer.eval_opponent, core)
    if trainer.eval_video:
        if not any(hasattr(logger.cls, "log_gif") for logger in config.loggers):
            raise SettingError("trainer.eval_video", "is unused, since the logger has no log_gif method.")
        plan = EvaluationPlan(config, 1, config.seed, core.spec)
        with own_randomness(config.seed), plan.for_video("trainer.eval_video") as trial:
            draw(trial, "trainer.eval_video")
    return sampler


def _build_loggers(
    config: Config, folder: RunFolder, logged_step: int, sweep_values: dict[str, str], cleanup: contextlib.ExitStack
) -> list[Logger]:
    loggers, stored = [], config.to_dict()
    for component in config.loggers:
        loggers.append(logger := component.build(run_dir=folder.path, start_step=logged_step + 1))
        if hasattr(logger, "close"):
            cleanup.callback(logger.close)
        if hasattr(logger, "log_status"):
            cleanup.push(functools.partial(_log_status, logger))
        if hasattr(logger, "log_text"):
            logger.log_text(logged_step + 1, "config", config_file_text(stored))
        # A tracker may have been out of reach at the first start.
        if hasattr(logger, "log_settings") and (not logged_step or isinstance(logger, Tracker)):
            logger.log_settings(sweep_values | settings_of(stored))
    return loggers


def _log_status(logger: Any, kind: type[BaseException] | None, *_: Any) -> None:
    if kind is None:
        logger.log_status("finished")
        return
    # The run's own failure is the one to report.
    with contextlib.suppress(Exception):
        logger.log_status("failed" if issubclass(kind, Exception) else "interrupted")


def _load_saved_weights(model: Model, policy: dict[str, Any]) -> list[str]:
    """Returns any reasons why the resume is not exact."""
    if policy["has_masks"] != model.has_masks:
        raise CheckpointError("The env has gained or lost its action masks since this run was saved.")
    check_layout(EnvSpec.from_json(policy["spec"]), model.spec, "The saved run")
    return [] if load_weights(model, policy) else ["the network's layers are in another order"]


def _restore(rounds: Rounds, checkpoint: dict[str, Any], fresh: Record) -> Record:
    record = Record(**checkpoint["record"])
    reasons = checkpoint["inexact"] + rounds.load_state_dict(checkpoint["training"])
    log.info("Resuming from %s.", position_of(checkpoint["policy"]))
    if record.execution != fresh.execution:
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
