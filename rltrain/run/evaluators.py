"""Builds the envs of evaluation and of videos. Their indices follow those of the training envs."""

import contextlib
import functools
from collections.abc import Callable

from rltrain.backends.executor import Executor
from rltrain.config.schema import Config
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.policy.models import check_layout
from rltrain.run.envs import SavedOpponent, build_opponent, build_sampler, seed_for_training
from rltrain.sampler.core import DirectSamplerCore
from rltrain.specs.spaces import EnvSpec
from rltrain.training.evaluation import Evaluator, ModelPlayer, step_with
from rltrain.training.evaluation_envs import BorrowedEnvs, FreshEnvs
from rltrain.training.step_limit import ENDLESS_STEPS, StepLimit
from rltrain.training.video import Camera
from rltrain.utils.errors import SettingError


class EvaluationPlan:
    """Which envs an evaluation plays. For a run that had none of its own, they are built as its training envs were."""

    def __init__(self, config: Config, episodes: int, seed: int, policy_spec: EnvSpec) -> None:
        self._config, self.seed, self._spec = config, seed, policy_spec
        self._opponent: SavedOpponent | None = None
        self._has_own = config.trainer.has_eval_envs
        # On Ray, the learner has an env of its own too.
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


def build_scorer(
    config: Config, model: Model, training: DirectSamplerCore, cleanup: contextlib.ExitStack
) -> Callable[[Executor], Evaluator | None]:
    """The envs are built at once, so that a failure refuses the run. The rest waits for an executor."""
    trainer = config.trainer
    if not trainer.eval_episodes:
        return lambda _: None
    plan = EvaluationPlan(config, trainer.eval_episodes, config.seed, model.spec)
    envs = (
        plan.in_lockstep(cleanup)
        if trainer.eval_envs
        else BorrowedEnvs(training, plan.seat_opponent, trainer.eval_max_steps or ENDLESS_STEPS, trainer.total_steps)
    )

    def finish(executor: Executor) -> Evaluator:
        player = ModelPlayer(model, envs.num_envs, executor, config.seed, trainer.eval_stochastic)
        return Evaluator(envs, player.at, trainer.eval_episodes, step_limit(config))

    return finish


def build_camera(
    config: Config, model: Model, executor: Executor, cleanup: contextlib.ExitStack, seed: int, key: str
) -> Camera:
    core = cleanup.enter_context(EvaluationPlan(config, 1, seed, model.spec).for_video(key))
    max_steps = config.trainer.eval_max_steps or core.traits.time_limit or config.env.max_episode_steps or ENDLESS_STEPS
    return Camera(core, functools.partial(step_with, Actor(model, 1, executor)), max_steps, key)
