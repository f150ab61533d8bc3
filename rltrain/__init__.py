"""A config-driven reinforcement-learning trainer. The names in `__all__` are its Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.analysis.policy import load_policy
    from rltrain.envs.batched import BatchEngine
    from rltrain.envs.buffers import BatchOutMinimalBuffers
    from rltrain.errors import RltrainError
    from rltrain.replay.batch import TransitionBatch
    from rltrain.replay.buffer import ReplayBuffer
    from rltrain.replay.columns import ActBatch, BatchBase
    from rltrain.replay.per import PerConfig, WeightNormalizer
    from rltrain.sampling.core import DirectSamplerCore
    from rltrain.sampling.hooks import Collect, DirectSamplerHook
    from rltrain.sampling.modes import SamplerExecutionMode
    from rltrain.sampling.sampler import DirectSampler
    from rltrain.sampling.trajectory import TrajectoryBuffer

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
    "SamplerExecutionMode",
    "TrajectoryBuffer",
    "TransitionBatch",
    "WeightNormalizer",
    "load_policy",
]

# Imported on first use, so that `--help` and env workers never wait for torch.
_MODULES = {
    "ActBatch": "replay.columns",
    "BatchBase": "replay.columns",
    "BatchEngine": "envs.batched",
    "BatchOutMinimalBuffers": "envs.buffers",
    "Collect": "sampling.hooks",
    "DirectSampler": "sampling.sampler",
    "DirectSamplerCore": "sampling.core",
    "DirectSamplerHook": "sampling.hooks",
    "PerConfig": "replay.per",
    "ReplayBuffer": "replay.buffer",
    "RltrainError": "errors",
    "SamplerExecutionMode": "sampling.modes",
    "TrajectoryBuffer": "sampling.trajectory",
    "TransitionBatch": "replay.batch",
    "WeightNormalizer": "replay.per",
    "load_policy": "analysis.policy",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rltrain' has no attribute {name!r}")
    return getattr(import_module(f"rltrain.{_MODULES[name]}"), name)
