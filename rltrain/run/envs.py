"""Builds a run's envs, for training, evaluation and videos, with a game's opponent and the source of experience."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.backends.executor import Executor
from rltrain.config.parsing import OPPONENTS
from rltrain.config.schema import Config, RaySettings
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.policy.loading import read_policy
from rltrain.policy.models import build_model, check_layout, restore_model
from rltrain.sampler.core import DirectSamplerCore, SamplerExecutionMode
from rltrain.sampler.direct import DirectSampler, DirectSamplerHook
from rltrain.sampler.games.match import Opponent
from rltrain.sampler.games.minimax import is_tictactoe, minimax_actions
from rltrain.sampler.random_play import random_legal_actions
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec
from rltrain.training.evaluation import BorrowedEnvs, FreshEnvs, step_with
from rltrain.training.sources import ExperienceSource, LocalSource
from rltrain.training.step_limit import ENDLESS_STEPS, StepLimit
from rltrain.training.video import Camera
from rltrain.utils.errors import CheckpointError, EnvError, SettingError, suggest
from rltrain.utils.seeding import derive_seed, seed_globals
from rltrain.utils.trees import Array


def build_sampler(
    config: Config,
    seed: int,
    num_envs: int,
    first_index: int = 0,
    *,
    evaluation: bool = False,
    inline: bool = False,
    for_video: bool = False,
    hook: DirectSamplerHook | None = None,
) -> DirectSampler:
    """In a run on Ray, each process steps its own envs inline."""
    settings, inline = config.sampler, inline or config.on_ray
    builder = config.env.for_constructor.build()
    builder.place(first_index, seed, evaluation)
    sampler: DirectSampler = settings.constructor.build(
        env=builder.for_video() if for_video else builder,
        hook=hook,
        mode=SamplerExecutionMode("inline" if inline else settings.mode),
        num_envs=num_envs,
        seed=seed,
        steps_per_collect=settings.steps_per_collect,
        num_workers=None if inline else settings.num_workers,
        env_timeout_seconds=settings.env_timeout_seconds,
        max_restarts=settings.max_restarts,
        max_fault_rate=settings.max_fault_rate,
        evaluation=evaluation,
    )
    return sampler


def seed_for_training(seed: int) -> None:
    seed_globals(derive_seed(seed, "globals"))
    torch.manual_seed(derive_seed(seed, "globals"))


def start_sampler(config: Config, envs: range, cleanup: contextlib.ExitStack) -> DirectSampler:
    """For training: seeds the global generators, resets the envs, and seats a game's opponent."""
    seed_for_training(config.seed)
    hook = config.sampler.hook.build(steps_per_collect=config.sampler.steps_per_collect)
    sampler = build_sampler(config, config.seed, len(envs), envs.start, hook=hook)
    core = cleanup.enter_context(sampler.core)
    core.reset_all_envs()
    if core.spec.is_game:
        name = config.trainer.opponent
        opponent = None if name == "self" else build_opponent("trainer.opponent", name, core)
        core.play_against(opponent, config.trainer.timeout_reward)
    return sampler


def build_source(
    config: Config,
    sampler: DirectSampler | None,
    model: Model,
    description: dict[str, Any],
    executor: Executor,
    random: np.random.Generator,
    cleanup: contextlib.ExitStack,
) -> ExperienceSource:
    """`description` is the model's, from which each Ray actor builds its copy."""
    if sampler is None or config.is_offline:
        return ExperienceSource()
    if not isinstance(config.sampler, RaySettings):
        return LocalSource(sampler, model, executor, random)
    from rltrain.distributed.source import RaySource

    build = functools.partial(_build_in_actor, config, description, sampler.core.records_info)
    return cleanup.enter_context(contextlib.closing(RaySource(build, config.seed, config.sampler, model)))


def _build_in_actor(
    config: Config,
    description: dict[str, Any],
    records_info: bool,
    envs: range,
    seed: int,
    cleanup: contextlib.ExitStack,
) -> tuple[ExperienceSource, Model]:
    torch.set_num_threads(1)
    sampler = start_sampler(replace(config, seed=seed), envs, cleanup)
    sampler.core.records_info = records_info
    check_layout(EnvSpec.from_json(description["spec"]), sampler.core.spec, "The learner's env")
    if sampler.core.has_masks != description["has_masks"]:
        raise EnvError("Its env and the learner's differ in having action masks.")
    model = build_model(description, sampler.core.spec, torch.device("cpu"))
    return LocalSource(sampler, model, Executor("traced"), np.random.default_rng(derive_seed(seed, "acting"))), model


def build_opponent(key: str, name: str, core: DirectSamplerCore) -> Opponent:
    """`core` must have been reset."""
    if name == "random":
        return lambda out, random: random_legal_actions(out.masks, random)
    if name == "minimax":
        if not is_tictactoe(core.spec):
            raise SettingError(key, "minimax plays only PettingZoo's tic-tac-toe. Use random, or a run's folder.")
        return minimax_actions
    if name == "heuristic":
        if core.heuristic_actions() is None:
            raise SettingError(key, "this game's engine has no heuristic. Use random, or a run's folder.")
        return lambda out, random: np.asarray(core.heuristic_actions())
    if name == "self":
        raise SettingError(
            key, f"against itself every policy scores alike. Use {', '.join(OPPONENTS)} or a run's folder."
        )
    if not Path(name).is_dir():
        hint = suggest(Path(name).name, OPPONENTS)
        raise SettingError(key, f"must be {', '.join(OPPONENTS)} or a run's folder, and there is no {name}.{hint}")
    try:
        model = restore_model(read_policy(name, best=False))
        check_layout(model.spec, core.spec, "The opponent")
    except CheckpointError as error:
        raise SettingError(key, str(error)) from None
    return SavedOpponent(Actor(model, core.num_envs, Executor("traced")), model.sha256())


class SavedOpponent:
    def __init__(self, actor: Actor, weights_sha256: str) -> None:
        self._actor, self.weights_sha256 = actor, weights_sha256

    def __call__(self, out: BatchOutMinimalBuffers, random: np.random.Generator) -> Array:
        return self._actor(out.obs, out.masks)


class EvaluationPlan:
    """Which envs an evaluation plays. For a run that had none of its own, they are built as its training envs were."""

    def __init__(self, config: Config, episodes: int, seed: int, policy_spec: EnvSpec) -> None:
        self._config, self.seed, self._spec = config, seed, policy_spec
        self._opponent: SavedOpponent | None = None
        self.only_seed: int | None = None
        """The seed of the one episode to report. The others are played too, since it may depend on them."""
        self.on_start: Callable[[DirectSamplerCore], None] = lambda core: None
        self._has_own = config.trainer.has_eval_envs
        # Their indices follow those of the training envs. On Ray, the learner has one of those too.
        self._first_index = config.sampler.num_envs + config.on_ray if self._has_own else 0
        self.num_envs = min(episodes, config.trainer.eval_envs) if self._has_own else config.sampler.num_envs

    def in_lockstep(self, cleanup: contextlib.ExitStack) -> FreshEnvs:
        envs = FreshEnvs(lambda count: self._started(self._build(0, count)), self.num_envs, self.seed)
        return cleanup.enter_context(contextlib.closing(envs))

    def build_one(self, env: int) -> DirectSamplerCore:
        return self._build(env, 1, inline=True)

    def for_video(self, key: str) -> DirectSamplerCore:
        """`key` is the setting that asked for a video."""
        index = self._first_index + self._config.trainer.eval_envs if self._has_own else 0
        try:
            return self._started(
                build_sampler(self._config, self.seed, 1, index, evaluation=True, inline=True, for_video=True).core
            )
        except SettingError as error:
            raise SettingError(key, f"needs an env that takes render_mode='rgb_array', but {error.problem}") from None

    def start(self, core: DirectSamplerCore) -> None:
        core.reset_all_envs()
        self.seat_opponent(core)
        check_layout(self._spec, core.spec, "The policy")
        self.on_start(core)

    def seat_opponent(self, core: DirectSamplerCore) -> None:
        """Another run's policy is loaded only once, since that run may still be training."""
        if core.spec.is_game:
            trainer = self._config.trainer
            opponent = self._opponent or build_opponent("trainer.eval_opponent", trainer.eval_opponent, core)
            self._opponent = opponent if isinstance(opponent, SavedOpponent) else None
            core.play_against(opponent, trainer.timeout_reward)

    def _build(self, env: int, count: int, inline: bool = False) -> DirectSamplerCore:
        if not (self._has_own or env):
            seed_for_training(self.seed)
        return build_sampler(
            self._config, self.seed, count, self._first_index + env, evaluation=True, inline=inline
        ).core

    def _started(self, core: DirectSamplerCore) -> DirectSamplerCore:
        with contextlib.ExitStack() as on_failure:
            self.start(on_failure.enter_context(core))
            on_failure.pop_all()
        return core


def step_limit(config: Config) -> StepLimit:
    return StepLimit(config.trainer.eval_max_steps, config.env.max_episode_steps)


def open_evaluation_envs(
    config: Config, spec: EnvSpec, training: DirectSamplerCore, cleanup: contextlib.ExitStack
) -> FreshEnvs | BorrowedEnvs:
    trainer = config.trainer
    # The final verdict on limits takes more episodes, and so uses every env.
    episodes = max(trainer.eval_episodes, trainer.eval_envs) if config.limits else trainer.eval_episodes
    plan = EvaluationPlan(config, episodes, config.seed, spec)
    if trainer.eval_envs:
        return plan.in_lockstep(cleanup)
    return BorrowedEnvs(training, plan.seat_opponent, trainer.eval_max_steps or ENDLESS_STEPS, not config.is_offline)


def build_camera(
    config: Config, model: Model, executor: Executor, cleanup: contextlib.ExitStack, seed: int, key: str
) -> Camera:
    core = cleanup.enter_context(EvaluationPlan(config, 1, seed, model.spec).for_video(key))
    max_steps = config.trainer.eval_max_steps or core.traits.time_limit or config.env.max_episode_steps or ENDLESS_STEPS
    return Camera(core, functools.partial(step_with, Actor(model, 1, executor)), max_steps, key)
