"""A config-driven reinforcement-learning trainer. The names in `__all__` are its Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.envs.batched import BatchEngine
    from rltrain.policy.loading import load_policy
    from rltrain.replay.buffer import ReplayBuffer
    from rltrain.replay.columns import ActBatch, BatchBase
    from rltrain.replay.per import PerConfig, WeightNormalizer
    from rltrain.run.python import Run, train
    from rltrain.sampler.core import DirectSamplerCore, SamplerExecutionMode
    from rltrain.sampler.direct import Collect, DirectSampler, DirectSamplerHook
    from rltrain.specs.batch import TransitionBatch
    from rltrain.specs.env_output import BatchOutMinimalBuffers
    from rltrain.specs.trajectory import TrajectoryBuffer
    from rltrain.utils.errors import RltrainError

__all__ = [
    "ActBatch",
    "BatchBase",
    "BatchEngine",
    "BatchOutMinimalBuffers",
    "Collect",
    "DirectSampler",
    "DirectSamplerCore",
    "DirectSamplerHook",
    "PerConfig",
    "ReplayBuffer",
    "RltrainError",
    "Run",
    "SamplerExecutionMode",
    "TrajectoryBuffer",
    "TransitionBatch",
    "WeightNormalizer",
    "load_policy",
    "train",
]

# Imported on first use, so that `--help` and env workers never wait for torch.
# The names beyond `__all__` are those that configs give as `_target_`, so their files are free to move.
_NAMES_BY_MODULE = {
    "config.schema": "DataSettings TrainerSettings",
    "run.python": "Run train",
    "utils.errors": "RltrainError",
    "specs.batch": "TransitionBatch",
    "specs.env_output": "BatchOutMinimalBuffers",
    "specs.trajectory": "TrajectoryBuffer",
    "envs.arcade": "AtariEnvs MinAtarEnvs",
    "envs.batched": "BatchEngine",
    "envs.builders": "GymEnvs",
    "envs.pettingzoo": "PettingZooEnvs",
    "envs.weiss": "Weiss",
    "logs.loggers": "NoLogger TensorBoardLogger",
    "logs.trackers": "MlflowLogger WandbLogger",
    "networks.encoders": "Encoder",
    "networks.normalizer": "Normalizer",
    "policy.loading": "load_policy",
    "replay.buffer": "ReplayBuffer",
    "replay.columns": "ActBatch BatchBase",
    "replay.per": "Lap PerConfig WeightNormalizer",
    "replay.rollout": "RolloutBuffer",
    "sampler.core": "DirectSamplerCore SamplerExecutionMode",
    "sampler.direct": "Collect DirectSampler DirectSamplerHook StepsHook",
    "sweeps.ray_tasks": "RayLauncher",
    "sweeps.search": "OptunaSearch",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rltrain' has no attribute {name!r}")
    return getattr(import_module(f"rltrain.{_MODULES[name]}"), name)
