"""Builds the envs of training, of evaluation and of videos."""

import contextlib
from typing import Any

from rltrain.agents.model import Model
from rltrain.analysis.evaluation import Evaluator
from rltrain.analysis.video import Camera
from rltrain.config.components import Node, factory
from rltrain.config.models import check_layout
from rltrain.config.opponents import build_opponent
from rltrain.errors import SettingError
from rltrain.execution.actor import Actor
from rltrain.execution.executor import Executor
from rltrain.sampling.core import DirectSamplerCore
from rltrain.sampling.sampler import DirectSampler


def build_sampler(config: Node, cleanup: contextlib.ExitStack, **changes: Any) -> DirectSampler:
    settings = {name: value for name, value in config["sampler"].items() if name != "hook"}
    hook = factory("sampler.hook", config["sampler"]["hook"])(steps_per_collect=settings["steps_per_collect"])
    arguments = {"env": factory("env", config["env"])(), "seed": config["seed"], "hook": hook} | changes
    sampler: DirectSampler = factory("sampler", settings)(**arguments)
    cleanup.callback(sampler.core.close)
    return sampler


def build_evaluator(
    config: Node, model: Model, executor: Executor, cleanup: contextlib.ExitStack, episodes: int, seed: int
) -> Evaluator:
    core = _evaluation_core(config, cleanup, seed, num_envs=min(episodes, config["trainer"]["eval_envs"]))
    check_layout(model.spec, core.spec, "The policy")
    return Evaluator(core, Actor(model, core.num_envs, executor), episodes, config["trainer"]["eval_max_steps"])


def build_filmed_core(config: Node, cleanup: contextlib.ExitStack, seed: int, key: str) -> DirectSamplerCore:
    builder = factory("env", config["env"])().for_video()
    try:
        core = _evaluation_core(config, cleanup, seed, num_envs=1, mode="inline", env=builder)
    except SettingError as error:
        raise SettingError(key, f"needs an env that takes render_mode='rgb_array', but {error.problem}") from None
    core.reset_all_envs()
    return core


def build_camera(
    config: Node, model: Model, executor: Executor, cleanup: contextlib.ExitStack, seed: int, key: str
) -> Camera:
    core = build_filmed_core(config, cleanup, seed, key)
    return Camera(core, Actor(model, 1, executor), config["trainer"]["eval_max_steps"], key)


def _evaluation_core(config: Node, cleanup: contextlib.ExitStack, seed: int, **changes: Any) -> DirectSamplerCore:
    core, trainer = build_sampler(config, cleanup, seed=seed, evaluation=True, **changes).core, config["trainer"]
    if core.spec.is_game:
        core.reset_all_envs()
        opponent = build_opponent("trainer.eval_opponent", trainer["eval_opponent"], core)
        core.play_against(opponent, trainer["timeout_reward"])
    return core
