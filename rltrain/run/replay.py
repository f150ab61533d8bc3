"""Builds a run's buffers, and decides whether replay goes in a GPU's memory."""

import gc
import logging
from dataclasses import replace
from typing import Any

import torch

from rltrain.config.schema import Config
from rltrain.learning.model import Model
from rltrain.replay.buffer import ReplayBuffer, load_kernels
from rltrain.replay.device import DeviceReplay
from rltrain.replay.hindsight import GoalRule
from rltrain.replay.ring import bytes_per_row
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import derive_seed

log = logging.getLogger(__name__)

# The rest is for the side pool of final frames, and for the update.
_SHARE_OF_DEVICE = 0.6


def build_buffer(config: Config, model: Model, rule: GoalRule | None, may_use_device: bool) -> Any:
    """For the steps that the run takes itself."""
    supplied = _supplied(config, model, "buffer") | {"num_envs": config.sampler.num_envs}
    buffer = config.buffer.for_constructor.build(**supplied)
    for name in ("gamma", "num_envs"):
        if hasattr(buffer, name) and getattr(buffer, name) != supplied[name]:
            raise SettingError(
                "buffer._target_",
                f"its {name} is {getattr(buffer, name)}, and the run's is {supplied[name]}. Let its constructor take "
                "**kwargs, and pass them on.",
            )
    if model.agent.is_on_policy:
        buffer.memory_size = model.memory_size
        return buffer
    if isinstance(buffer, ReplayBuffer):
        buffer.compose(model.memory_size, rule)
    load_kernels()
    is_on_device = may_use_device and not rule and _goes_on_device(config, model.spec)
    return DeviceReplay(buffer, model.device) if is_on_device else buffer


def build_data_buffer(
    config: Config, model: Model, capacity: int, rule: GoalRule | None, is_held_out: bool
) -> ReplayBuffer:
    """For logged steps. It is the built-in class, whatever the run's own buffer is."""
    kept = ("n_step", "reward_clip", *(() if is_held_out else ("per", "min_priority", "priority")))
    component = config.buffer.for_constructor
    component = replace(component.without(*component.arguments.keys() - kept), target="rltrain.ReplayBuffer")
    try:
        rows = max(capacity, component.get("n_step", 1))
        buffer: ReplayBuffer = component.build(capacity=rows, **_supplied(config, model, "data"))
    except SettingError as error:
        if error.key != "buffer.capacity":
            raise
        problem = f"its {capacity:,} steps do not fit: {error.problem.partition('. Lower')[0]}."
        raise SettingError("data.source", problem) from None
    return buffer.compose(model.memory_size, None if is_held_out else rule, is_logged=True)


def free_bytes(device: str) -> int:
    # What a sweep's earlier jobs have left, to the collector or in torch's cache, would count as used.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(torch.device(device).index or 0)[0]


def _supplied(config: Config, model: Model, stream: str) -> dict[str, Any]:
    return {
        "observation_space": model.spec.observation_space,
        "action_space": model.spec.agent_action_space,
        "seed": derive_seed(config.seed, stream),
        "gamma": model.agent.gamma,
        "frame_stack": config.env.frame_stack,
    }


def _goes_on_device(config: Config, spec: EnvSpec) -> bool:
    choice = config.trainer.replay_on
    if not config.uses_gpu or choice == "host" or config.data.source or config.buffer.cls is not ReplayBuffer:
        return False
    row = bytes_per_row(spec.observation_space, spec.agent_action_space, config.env.frame_stack)
    needed, free = row * config.buffer.get("capacity", 0), free_bytes(config.device)
    sizes = f"replay needs {needed / 1e9:.1f} GB, and {config.device} has {free / 1e9:.1f} GB free"
    if choice == "device" and needed > free:
        raise SettingError("trainer.replay_on", f"{sizes}. Use host, or lower buffer.capacity.")
    if choice == "auto" and needed > _SHARE_OF_DEVICE * free:
        log.info("Replay stays in host memory: %s.", sizes)
        return False
    return True
