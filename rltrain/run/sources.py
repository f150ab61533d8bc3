"""Builds a run's `ExperienceSource`: a sampler in this process, or Ray actors that each build one."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from rltrain.backends.executor import Executor
from rltrain.config.components import Node, factory
from rltrain.distributed.connection import connect
from rltrain.distributed.settings import RaySettings
from rltrain.learning.model import Model
from rltrain.policy.models import build_model, check_layout, describe_built
from rltrain.run.samplers import inline, on_ray, start_sampler, without_hook
from rltrain.sampler.direct import DirectSampler
from rltrain.specs.spaces import EnvSpec
from rltrain.training.held_out import NoEnvs
from rltrain.training.local_source import LocalSource
from rltrain.training.protocols import ExperienceSource
from rltrain.utils.budget import is_offline
from rltrain.utils.errors import EnvError
from rltrain.utils.seeding import derive_seed


def check_source(config: Node, model: Model) -> None:
    if on_ray(config):
        _ray_settings(config).check_agent(model.agent)


def connect_source(config: Node) -> None:
    if on_ray(config) and not is_offline(config):
        connect("sampler.address", config["sampler"]["address"], config)


def build_source(
    config: Node,
    sampler: DirectSampler | None,
    model: Model,
    executor: Executor,
    random: np.random.Generator,
    cleanup: contextlib.ExitStack,
) -> ExperienceSource:
    if sampler is None or is_offline(config):
        return NoEnvs()
    if not on_ray(config):
        return LocalSource(sampler, model, executor, random)
    from rltrain.distributed.source import RaySource

    build = functools.partial(_build_in_actor, config, describe_built(config, model))
    return cleanup.enter_context(contextlib.closing(RaySource(build, config["seed"], _ray_settings(config), model)))


def _ray_settings(config: Node) -> RaySettings:
    settings: RaySettings = factory("sampler", without_hook(config["sampler"]))()
    return settings


def _build_in_actor(
    config: Node, description: dict[str, Any], envs: range, seed: int, cleanup: contextlib.ExitStack
) -> tuple[ExperienceSource, Model]:
    torch.set_num_threads(1)
    sampler = start_sampler(inline(config, len(envs)) | {"seed": seed}, cleanup, envs.start)
    check_layout(EnvSpec.from_json(description["spec"]), sampler.core.spec, "The learner's env")
    if sampler.core.has_masks != description["has_masks"]:
        raise EnvError("Its env and the learner's differ in having action masks.")
    model = build_model(description, sampler.core.spec, torch.device("cpu"))
    return LocalSource(sampler, model, Executor("traced"), np.random.default_rng(derive_seed(seed, "acting"))), model
