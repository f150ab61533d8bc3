"""Builds the envs of evaluation and of videos. They are numbered on from training's."""

import contextlib
from collections.abc import Callable
from typing import Any

from rltrain.agents.actor import Actor
from rltrain.agents.model import Model
from rltrain.base.budget import is_offline
from rltrain.base.errors import SettingError
from rltrain.build.opponents import build_opponent
from rltrain.build.samplers import build_sampler, on_ray, seed_for_training
from rltrain.compile.executor import Executor
from rltrain.config.components import Node
from rltrain.policy.models import check_layout
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.games.match import Opponent
from rltrain.training.evaluation import BorrowedEnvs, Evaluator, FreshEnvs, ModelPlayer, playing
from rltrain.training.scoring import EvaluationScorer, Scorer, TrainingScorer
from rltrain.training.video import Camera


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


def evaluation_envs(config: Node, model: Model, episodes: int, seed: int, cleanup: contextlib.ExitStack) -> FreshEnvs:
    """A run that had none of its own gets envs that are built as its training envs were."""
    trainer, seat = config["trainer"], _opponent_seater(config)

    def build() -> DirectSamplerCore:
        if trainer["eval_envs"] and trainer["eval_episodes"]:
            count = min(episodes, trainer["eval_envs"])
            return _started_core(config, seat, _first_spare_index(config), seed=seed, num_envs=count)
        seed_for_training(seed)
        return _started_core(config, seat, 0, seed=seed, num_envs=config["sampler"]["num_envs"])

    envs = cleanup.enter_context(contextlib.closing(FreshEnvs(build, seed)))
    check_layout(model.spec, envs.core.spec, "The policy")
    return envs


def build_scorer(
    config: Node, model: Model, training: DirectSamplerCore, cleanup: contextlib.ExitStack
) -> Callable[[Executor], Scorer]:
    """The envs are built at once, so that a failure refuses the run. The rest waits for an executor."""
    seed, trainer = config["seed"], config["trainer"]
    episodes, max_steps, borrows = trainer["eval_episodes"], trainer["eval_max_steps"], not trainer["eval_envs"]
    if not episodes:
        return lambda _: TrainingScorer()
    envs = (
        BorrowedEnvs(training, _opponent_seater(config), max_steps, trainer["total_steps"])
        if borrows
        else evaluation_envs(config, model, episodes, seed, cleanup)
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
    try:
        core = _started_core(
            config, _opponent_seater(config), first, for_video=True, seed=seed, num_envs=1, mode="inline"
        )
    except SettingError as error:
        raise SettingError(key, f"needs an env that takes render_mode='rgb_array', but {error.problem}") from None
    return cleanup.enter_context(core)


def build_camera(
    config: Node, model: Model, executor: Executor, cleanup: contextlib.ExitStack, seed: int, key: str
) -> Camera:
    core = build_filmed_core(config, cleanup, seed, key)
    return Camera(core, playing(Actor(model, 1, executor), core), config["trainer"]["eval_max_steps"], key)


def _first_spare_index(config: Node) -> int:
    """On Ray, the learner has an env of its own too."""
    return int(config["sampler"]["num_envs"] + on_ray(config))


def _started_core(
    config: Node, seat_opponent: Callable[[DirectSamplerCore], None], first_index: int, **changes: Any
) -> DirectSamplerCore:
    with contextlib.ExitStack() as on_failure:
        core = on_failure.enter_context(build_sampler(config, first_index, evaluation=True, **changes).core)
        core.reset_all_envs()
        seat_opponent(core)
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
