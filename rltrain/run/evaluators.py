"""Builds the envs of evaluation and of videos. They are numbered on from training's."""

import contextlib
from collections.abc import Callable
from typing import Any

from rltrain.backends.executor import Executor
from rltrain.config.components import Node
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.policy.models import check_layout
from rltrain.run.opponents import build_opponent
from rltrain.run.samplers import build_sampler, on_ray, seed_for_training
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.games.match import Opponent
from rltrain.specs.spaces import EnvSpec
from rltrain.training.evaluation import BorrowedEnvs, Evaluator, FreshEnvs, ModelPlayer, playing
from rltrain.training.scoring import EvaluationScorer, Scorer, TrainingScorer
from rltrain.training.step_limit import ENDLESS_STEPS, configured_steps
from rltrain.training.video import Camera
from rltrain.utils.budget import is_offline
from rltrain.utils.errors import SettingError


def check_evaluation(config: Node) -> None:
    trainer = config["trainer"]
    if trainer["eval_episodes"] and trainer["eval_envs"]:
        return
    key = "trainer.eval_envs" if trainer["eval_episodes"] else "trainer.eval_episodes"
    if trainer["eval_video"]:
        raise SettingError("trainer.eval_video", f"needs an env of its own, and {key} is 0.")
    if trainer["eval_episodes"] and config["env"].get("eval_kwargs"):
        raise SettingError("env.eval_kwargs", "needs envs of its own. Raise trainer.eval_envs, or use rltrain eval.")
    if trainer["eval_episodes"] and on_ray(config):
        raise SettingError(key, "cannot be 0 with sampler=ray, whose envs are in other processes.")


class EvaluationPlan:
    """Which envs an evaluation plays. A run that had none of its own gets envs that are built as its training envs were."""

    def __init__(self, config: Node, episodes: int, seed: int, policy_spec: EnvSpec) -> None:
        trainer = config["trainer"]
        self._config, self.seed, self._spec, self._seat = config, seed, policy_spec, _opponent_seater(config)
        self._has_own = trainer["eval_envs"] and trainer["eval_episodes"]
        self.num_envs: int = min(episodes, trainer["eval_envs"]) if self._has_own else config["sampler"]["num_envs"]

    def in_lockstep(self, cleanup: contextlib.ExitStack) -> FreshEnvs:
        def build() -> DirectSamplerCore:
            return _started(self._build(0, num_envs=self.num_envs), self.start)

        return cleanup.enter_context(contextlib.closing(FreshEnvs(build, self.seed)))

    def build_one(self, env: int) -> DirectSamplerCore:
        return self._build(env, num_envs=1, mode="inline")

    def start(self, core: DirectSamplerCore) -> None:
        core.reset_all_envs()
        self._seat(core)
        check_layout(self._spec, core.spec, "The policy")

    def _build(self, env: int, **changes: Any) -> DirectSamplerCore:
        if not (self._has_own or env):
            seed_for_training(self.seed)
        index = env + (_first_spare_index(self._config) if self._has_own else 0)
        return build_sampler(self._config, index, evaluation=True, seed=self.seed, **changes).core


def build_scorer(
    config: Node, model: Model, training: DirectSamplerCore, cleanup: contextlib.ExitStack
) -> Callable[[Executor], Scorer]:
    """The envs are built at once, so that a failure refuses the run. The rest waits for an executor."""
    seed, trainer = config["seed"], config["trainer"]
    episodes, max_steps, borrows = trainer["eval_episodes"], configured_steps(config), not trainer["eval_envs"]
    if not episodes:
        return lambda _: TrainingScorer()
    envs = (
        BorrowedEnvs(training, _opponent_seater(config), max_steps or ENDLESS_STEPS, trainer["total_steps"])
        if borrows
        else EvaluationPlan(config, episodes, seed, model.spec).in_lockstep(cleanup)
    )

    def finish(executor: Executor) -> Scorer:
        player = ModelPlayer(model, envs.num_envs, executor, seed, trainer["eval_stochastic"])
        return EvaluationScorer(
            Evaluator(envs, episodes, max_steps), player, interrupts_rounds=borrows and not is_offline(config)
        )

    return finish


def build_filmed_core(config: Node, cleanup: contextlib.ExitStack, seed: int, key: str) -> DirectSamplerCore:
    first = (
        _first_spare_index(config) + config["trainer"]["eval_envs"]
        if config["trainer"]["eval_envs"] and config["trainer"]["eval_episodes"]
        else 0
    )

    def start(core: DirectSamplerCore) -> None:
        core.reset_all_envs()
        _opponent_seater(config)(core)

    try:
        sampler = build_sampler(config, first, for_video=True, evaluation=True, seed=seed, num_envs=1, mode="inline")
        core = _started(sampler.core, start)
    except SettingError as error:
        raise SettingError(key, f"needs an env that takes render_mode='rgb_array', but {error.problem}") from None
    return cleanup.enter_context(core)


def build_camera(
    config: Node, model: Model, executor: Executor, cleanup: contextlib.ExitStack, seed: int, key: str
) -> Camera:
    core = build_filmed_core(config, cleanup, seed, key)
    max_steps = configured_steps(config) or core.traits.time_limit or ENDLESS_STEPS
    return Camera(core, playing(Actor(model, 1, executor), core), max_steps, key)


def _first_spare_index(config: Node) -> int:
    """On Ray, the learner has an env of its own too."""
    return int(config["sampler"]["num_envs"] + on_ray(config))


def _started(core: DirectSamplerCore, start: Callable[[DirectSamplerCore], None]) -> DirectSamplerCore:
    with contextlib.ExitStack() as on_failure:
        start(on_failure.enter_context(core))
        on_failure.pop_all()
    return core


def _opponent_seater(config: Node) -> Callable[[DirectSamplerCore], None]:
    """A run that serves as the opponent is loaded once, though it may train on."""
    trainer = config["trainer"]
    saved: dict[str, Opponent] = {}

    def seat(core: DirectSamplerCore) -> None:
        if core.spec.is_game:
            opponent = saved.get("opponent") or build_opponent("trainer.eval_opponent", trainer["eval_opponent"], core)
            if hasattr(opponent, "weights_sha256"):
                saved["opponent"] = opponent
            core.play_against(opponent, trainer["timeout_reward"])

    return seat
