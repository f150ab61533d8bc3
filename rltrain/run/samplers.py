"""Builds the envs of training, of evaluation and of videos."""

import contextlib
from typing import Any

import torch

from rltrain.config.components import Node, factory
from rltrain.run.env_fit import check_fits_env
from rltrain.run.opponents import build_opponent
from rltrain.sampler.direct import DirectSampler
from rltrain.utils.seeding import derive_seed, seed_globals


def on_ray(config: Node) -> bool:
    return bool(config["sampler"].get("mode") == "ray")


def inline(config: Node, num_envs: int) -> Node:
    """The config of some of a Ray run's envs in one process: an actor's, or those of evaluation."""
    shared = ("steps_per_collect", "env_timeout_seconds", "max_restarts", "max_fault_rate", "hook")
    sampler = {"_target_": "rltrain.DirectSampler.from_settings", "mode": "inline"}
    sampler |= {name: config["sampler"][name] for name in shared}
    return config | {"sampler": sampler | {"num_envs": num_envs, "num_workers": None}}


def build_sampler(config: Node, first_index: int = 0, for_video: bool = False, **changes: Any) -> DirectSampler:
    """For a run on Ray this is one env in this process, unless `changes` say otherwise."""
    config = inline(config, 1) if on_ray(config) else config
    settings = without_hook(config["sampler"])
    arguments = {"seed": config["seed"], "evaluation": False} | changes
    builder = factory("env", config["env"])()
    builder.place(first_index, arguments["seed"], arguments["evaluation"])
    # A user's hook steers training alone, so evaluation needs not even its module.
    if not arguments["evaluation"]:
        hook = factory("sampler.hook", config["sampler"]["hook"])
        arguments["hook"] = hook(steps_per_collect=settings["steps_per_collect"])
    build = factory("sampler", settings)
    sampler: DirectSampler = build(env=builder.for_video() if for_video else builder, **{"hook": None} | arguments)
    return sampler


def without_hook(sampler: Node) -> Node:
    return {name: value for name, value in sampler.items() if name != "hook"}


def seed_for_training(seed: int) -> None:
    seed_globals(derive_seed(seed, "globals"))
    torch.manual_seed(derive_seed(seed, "globals"))


def start_sampler(config: Node, cleanup: contextlib.ExitStack, first_index: int = 0) -> DirectSampler:
    """For training: the global generators are seeded, the envs reset, and a game's opponent is seated."""
    seed_for_training(config["seed"])
    sampler, trainer = build_sampler(config, first_index), config["trainer"]
    core = cleanup.enter_context(sampler.core)
    check_fits_env(config, core.spec)
    core.reset_all_envs()
    if core.spec.is_game:
        name = trainer["opponent"]
        opponent = None if name == "self" else build_opponent("trainer.opponent", name, core)
        core.play_against(opponent, trainer["timeout_reward"])
    return sampler
