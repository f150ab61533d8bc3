"""Helpers that several test files use."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from hydra import compose, initialize_config_module

from rltrain.backends.executor import Executor
from rltrain.config.composed import plain_config
from rltrain.config.parsing import parse
from rltrain.policy.models import build_model, describe_model
from rltrain.specs.batch import BatchLayout, RolloutBatch, aligned_zeros, fields_of
from rltrain.specs.spaces import EnvSpec
from rltrain.training.updater import Updater
from rltrain.utils.trees import leaves

USER = Path(__file__).parent
CPU = torch.device("cpu")
DISCRETE = ["dqn", "rainbow", "iqn", "ppo"]
CONTINUOUS = ["sac", "td3", "crossq", "ppo"]
AGENTS = ["dqn", "rainbow", "iqn", "sac", "td3", "crossq", "ppo"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses calls or files that only Linux has")


def tiny(overrides):
    """These overrides, on top of settings that make a run take a moment."""
    settings = {
        "agent": "dqn",
        "tuned": "none",
        "network.hidden": "[16]",
        "trainer.total_steps": 240,
        "trainer.batch_size": 16,
        "trainer.eval_every": 120,
        "trainer.eval_episodes": 2,
        "trainer.log_every": 40,
        "trainer.stop_at_return": "null",
        "trainer.compile": "false",
        "sampler.num_envs": 2,
    }
    if "agent=ppo" in overrides:
        settings |= {"sampler.steps_per_collect": 20, "buffer.epochs": 2}
    else:
        settings |= {"trainer.learning_starts": 40, "trainer.updates_per_step": 0.25, "buffer.capacity": 100}
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    return [*(f"{key}={value}" for key, value in settings.items() if key not in given), *overrides]


def composed(*overrides):
    with initialize_config_module("rltrain.conf", version_base="1.3"):
        config = plain_config(compose("config", ["agent=dqn", *overrides]))
    return parse(config)


def small_model(overrides, masks=False, continuous=None):
    """An agent for 3 observations and 3 actions, with the same weights at each call."""
    if continuous is None:
        continuous = any(f"agent={name}" in overrides for name in ("sac", "td3", "crossq"))
    spec = EnvSpec(spaces.Box(-5, 5, (3,)), spaces.Box(-1, 1, (3,)) if continuous else spaces.Discrete(3))
    hidden = [] if "network._target_" in overrides or "network.hidden" in overrides else ["network.hidden=[16,16]"]
    config = composed("tuned=none", *hidden, *overrides.split())
    torch.manual_seed(0)
    return build_model(describe_model(config, spec, masks), spec, CPU)


def random_batch(model, size=8):
    spec, random = model.spec, torch.Generator().manual_seed(1)
    layout = BatchLayout(spec.observation_space, spec.agent_action_space)
    batch = layout.allocate(size, spec.mask_size if model.has_masks else 0, aligned_zeros)
    if model.agent.is_on_policy:
        extra = {name: torch.zeros(size, 1) for name in ("log_probs", "advantages", "returns")}
        batch = RolloutBatch(**fields_of(batch), **extra)
    for tensor in leaves(fields_of(batch)):
        if tensor.is_floating_point():
            tensor.uniform_(-1, 1, generator=random)
        else:
            tensor.random_(2 if tensor.dtype == torch.bool else 3, generator=random)
    batch.weights.abs_()
    if model.has_masks:
        batch.masks.scatter_(1, batch.actions, True)
        batch.next_masks[0], batch.discounts[0] = False, 0
        batch.next_masks[1:, 1] = True
    return batch


def updater_for(model, batch, mode="eager"):
    """It is traced on zeros, as in a run."""
    tensors = leaves(fields_of(batch))
    values = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.zero_()
    updater = Updater(model, batch, Executor(mode), np.random.default_rng(0))
    updater.bind()
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
    return updater


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in leaves(arrays)])


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def are_gone(pids):
    def state(pid):
        try:
            return psutil.Process(int(pid)).status()
        except psutil.NoSuchProcess:
            return psutil.STATUS_ZOMBIE

    return all(state(pid) == psutil.STATUS_ZOMBIE for pid in pids)


def summaries(sweep):
    return {file.parent.name: json.loads(file.read_text()) for file in sorted(Path(sweep).glob("*/summary.json"))}


def field(name, sweep="sweep"):
    return {job: summary[name] for job, summary in summaries(sweep).items()}
