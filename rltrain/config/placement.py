"""Where a run's updates and its replay go."""

import logging

import torch

from rltrain.cluster.settings import on_ray
from rltrain.config.components import Node, factory, target_of
from rltrain.config.derived import way_of
from rltrain.config.validation import is_on_policy
from rltrain.errors import SettingError
from rltrain.execution.executor import Executor
from rltrain.execution.gpu import GpuExecutor
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.memory import bytes_per_row
from rltrain.replay.rollout import RolloutBuffer
from rltrain.sampling.core import DirectSamplerCore
from rltrain.seeding import derive_seed

log = logging.getLogger(__name__)

# The rest is for the side pool of final frames, and for the update.
_SHARE_OF_DEVICE = 0.6


def uses_gpu(config: Node) -> bool:
    return bool(config["device"] != "cpu")


def build_executor(config: Node) -> Executor:
    if not uses_gpu(config):
        return Executor(way_of(config))
    trainer = config["trainer"]
    # An on-policy agent must act with the very weights that it then improves.
    overlaps = trainer["overlap"] and not is_on_policy(config)
    return GpuExecutor(way_of(config), torch.device(config["device"]), overlaps, trainer["tf32"])


def build_buffer(config: Node, core: DirectSamplerCore, may_use_device: bool) -> ReplayBuffer | RolloutBuffer:
    node, extra = config["buffer"], {}
    if may_use_device and _goes_on_device(config, core):
        node = node | {"_target_": "rltrain.replay.device.DeviceReplay"}
        extra = {"device": torch.device(config["device"])}
    buffer: ReplayBuffer | RolloutBuffer = factory("buffer", node)(
        observation_space=core.spec.observation_space,
        action_space=core.spec.agent_action_space,
        seed=derive_seed(config["seed"], "buffer"),
        num_envs=config["sampler"]["num_envs"] if on_ray(config) else core.num_envs,
        gamma=config["agent"]["gamma"],
        frame_stack=config["env"].get("frame_stack", 1),
        **extra,
    )
    return buffer


def replay_bytes(config: Node, core: DirectSamplerCore) -> int:
    row = bytes_per_row(core.spec.observation_space, core.spec.agent_action_space, config["env"].get("frame_stack", 1))
    return int(row * config["buffer"].get("capacity", 0))


def free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info(torch.device(device).index or 0)[0]


def _goes_on_device(config: Node, core: DirectSamplerCore) -> bool:
    choice = config["trainer"]["replay_on"]
    if not uses_gpu(config) or choice == "host" or target_of("buffer", config["buffer"]) is not ReplayBuffer:
        return False
    needed, free = replay_bytes(config, core), free_bytes(config["device"])
    sizes = f"replay needs {needed / 1e9:.1f} GB, and {config['device']} has {free / 1e9:.1f} GB free"
    if choice == "device" and needed > free:
        raise SettingError("trainer.replay_on", f"{sizes}. Use host, or lower buffer.capacity.")
    if choice == "auto" and needed > _SHARE_OF_DEVICE * free:
        log.info("Replay stays in host memory: %s.", sizes)
        return False
    return True
