"""Builds the envs of training, of evaluation and of videos."""

import contextlib
from typing import Any

import torch

from rltrain.agents.actor import Actor
from rltrain.agents.model import Model
from rltrain.base.errors import SettingError
from rltrain.base.seeding import derive_seed, seed_globals
from rltrain.build.env_fit import check_fits_env
from rltrain.build.opponents import build_opponent
from rltrain.compile.executor import Executor
from rltrain.config.components import Node, factory
from rltrain.policy.models import check_layout
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.direct import DirectSampler
from rltrain.training.evaluation import Evaluator
from rltrain.training.video import Camera


def on_ray(config: Node) -> bool:
    return bool(config["sampler"].get("mode") == "ray")


def inline(config: Node, num_envs: int) -> Node:
    """The config of some of a Ray run's envs in one process: an actor's, or those of evaluation."""
    shared = ("steps_per_collect", "env_timeout_seconds", "max_restarts", "max_fault_rate", "hook")
    sampler = {"_target_": "rltrain.DirectSampler.from_settings", "mode": "inline"}
    sampler |= {name: config["sampler"][name] for name in shared}
    return config | {"sampler": sampler | {"num_envs": num_envs, "num_workers": None}}


def build_sampler(config: Node, cleanup: contextlib.ExitStack, **changes: Any) -> DirectSampler:
    """For a run on Ray this is one env in this process, unless `changes` say otherwise."""
    config = inline(config, 1) if on_ray(config) else config
    settings = without_hook(config["sampler"])
    hook = factory("sampler.hook", config["sampler"]["hook"])(steps_per_collect=settings["steps_per_collect"])
    arguments = {"env": factory("env", config["env"])(), "seed": config["seed"], "hook": hook} | changes
    sampler: DirectSampler = factory("sampler", settings)(**arguments)
    cleanup.callback(sampler.core.close)
    return sampler


def without_hook(sampler: Node) -> Node:
    return {name: value for name, value in sampler.items() if name != "hook"}


def start_sampler(config: Node, cleanup: contextlib.ExitStack) -> DirectSampler:
    """For training: the global generators are seeded, the envs reset, and a game's opponent is seated."""
    seed_globals(derive_seed(config["seed"], "globals"))
    torch.manual_seed(derive_seed(config["seed"], "globals"))
    sampler, trainer = build_sampler(config, cleanup), config["trainer"]
    core = sampler.core
    check_fits_env(config, core.spec)
    core.reset_all_envs()
    if core.spec.is_game:
        name = trainer["opponent"]
        opponent = None if name == "self" else build_opponent("trainer.opponent", name, core)
        core.play_against(opponent, trainer["timeout_reward"])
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
