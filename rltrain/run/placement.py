"""Where a run's updates and its replay go."""

import contextlib
import gc
import logging
from typing import Any, TypeAlias

import torch

from rltrain.backends.cuda.executor import GpuExecutor
from rltrain.backends.executor import Executor
from rltrain.config.components import Node, factory, target_of
from rltrain.learning.model import Model
from rltrain.policy.models import has_memory
from rltrain.replay.buffer import ReplayBuffer, load_kernels
from rltrain.replay.footprint import bytes_per_row
from rltrain.replay.goals import GoalRule
from rltrain.replay.rollout import RolloutBuffer
from rltrain.run.derived import compile_mode
from rltrain.run.hindsight import replay_node
from rltrain.run.samplers import on_ray
from rltrain.run.validation import is_on_policy
from rltrain.sampler.core import DirectSamplerCore
from rltrain.specs.spaces import EnvSpec
from rltrain.training.device_learner import DeviceReplayLearner
from rltrain.training.learners import BufferLearner, ReplayLearner, RolloutLearner
from rltrain.training.protocols import Buffer
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import derive_seed

log = logging.getLogger(__name__)

LearnerClass: TypeAlias = type[BufferLearner[Any]]

_FOR_MEMORY = {
    ReplayBuffer: "rltrain.replay.sequences.SequenceReplay",
    RolloutBuffer: "rltrain.replay.sequence_rollout.SequenceRollout",
}
# The rest is for the side pool of final frames, and for the update.
_SHARE_OF_DEVICE = 0.6


def uses_gpu(config: Node) -> bool:
    return bool(config["device"] != "cpu")


def check_device(device: str) -> None:
    """Refuses one that this machine lacks."""
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise SettingError("device", f"{device} is not there: torch sees {count} GPUs. Use device=cpu.")


def mention_idle_gpu(config: Node) -> None:
    could_use_one = not (has_memory(config["network"]) or config["buffer"].get("priority"))
    if could_use_one and not uses_gpu(config) and torch.cuda.device_count():
        log.debug("This machine's GPU stays idle. device=cuda would use it, on a path that is still untested.")


def check_memory_fits(config: Node, spec: EnvSpec) -> None:
    """Refuses what a memory does not work with."""
    if not has_memory(config["network"]):
        return
    agent = target_of("agent", config["agent"])
    others = {
        f"{agent.__name__}, but with agent=auto or agent=ppo": agent.memory_teacher is None,
        "two-player games": spec.is_game,
        "sampler=ray": on_ray(config),
        "a buffer of your own": target_of("buffer", config["buffer"]) not in _FOR_MEMORY,
        "device=cuda": uses_gpu(config),
    }
    if clashing := [name for name, clashes in others.items() if clashes]:
        raise SettingError("network.memory", f"does not work with {clashing[0]}.")


def build_executor(config: Node, model: Model, cleanup: contextlib.ExitStack) -> Executor:
    if not uses_gpu(config):
        return Executor(compile_mode(config))
    trainer = config["trainer"]
    # An on-policy agent must act with the very weights that it then improves.
    overlaps = trainer["overlap"] and not is_on_policy(config)
    if any(isinstance(part, torch.nn.RNNBase) for part in model.python_objects()):
        # cuDNN's RNNs give no gradients in evaluation mode, in which PPO learns and actors learn through critics.
        cleanup.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    executor = GpuExecutor(compile_mode(config), torch.device(config["device"]), overlaps, trainer["tf32"])
    cleanup.callback(executor.close)
    return executor


def build_buffer(
    config: Node, core: DirectSamplerCore, memory_size: int, may_use_device: bool, rule: GoalRule | None = None
) -> tuple[Buffer, LearnerClass]:
    """With the class that learns from it."""
    extra: dict[str, Any]
    node, extra = replay_node(config["buffer"], rule)
    learner: LearnerClass = RolloutLearner if is_on_policy(config) else ReplayLearner
    if memory_size:
        node, extra = node | {"_target_": _FOR_MEMORY[target_of("buffer", node)]}, {"memory_size": memory_size}
    elif may_use_device and _goes_on_device(config, core):
        node = node | {"_target_": "rltrain.replay.device.DeviceReplay"}
        extra, learner = {"device": torch.device(config["device"])}, DeviceReplayLearner
    supplied = {
        "observation_space": core.spec.observation_space,
        "action_space": core.spec.agent_action_space,
        "seed": derive_seed(config["seed"], "buffer"),
        "num_envs": config["sampler"]["num_envs"] if on_ray(config) else core.num_envs,
        "gamma": config["agent"]["gamma"],
        "frame_stack": config["env"].get("frame_stack", 1),
    }
    if memory_size and learner is RolloutLearner:
        del supplied["num_envs"], supplied["frame_stack"]
    buffer: Buffer = factory("buffer", node)(**supplied, **extra)
    for name in ("gamma", "num_envs"):
        if hasattr(buffer, name) and getattr(buffer, name) != supplied[name]:
            raise SettingError(
                "buffer._target_",
                f"its {name} is {getattr(buffer, name)}, and the run's is {supplied[name]}. Let its constructor take "
                "**kwargs, and pass them on.",
            )
    if learner is not RolloutLearner:
        load_kernels()
    return buffer, learner


def replay_bytes(config: Node, core: DirectSamplerCore) -> int:
    row = bytes_per_row(core.spec.observation_space, core.spec.agent_action_space, config["env"].get("frame_stack", 1))
    return int(row * config["buffer"].get("capacity", 0))


def free_bytes(device: str) -> int:
    # What a sweep's earlier jobs have left, to the collector or in torch's cache, would count as used.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(torch.device(device).index or 0)[0]


def _goes_on_device(config: Node, core: DirectSamplerCore) -> bool:
    choice = config["trainer"]["replay_on"]
    if not uses_gpu(config) or choice == "host" or target_of("buffer", config["buffer"]) is not ReplayBuffer:
        return False
    if key := "data.source" if config["data"]["source"] else config["buffer"].get("hindsight") and "buffer.hindsight":
        if choice == "device":
            raise SettingError("trainer.replay_on", f"must be host or auto with {key}.")
        return False
    needed, free = replay_bytes(config, core), free_bytes(config["device"])
    sizes = f"replay needs {needed / 1e9:.1f} GB, and {config['device']} has {free / 1e9:.1f} GB free"
    if choice == "device" and needed > free:
        raise SettingError("trainer.replay_on", f"{sizes}. Use host, or lower buffer.capacity.")
    if choice == "auto" and needed > _SHARE_OF_DEVICE * free:
        log.info("Replay stays in host memory: %s.", sizes)
        return False
    return True
