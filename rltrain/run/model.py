"""Builds a run's model with its optimizer, and the executor that runs its updates."""

import contextlib
import logging
from typing import Any

import torch

from rltrain.backends.cuda.executor import GpuExecutor
from rltrain.backends.executor import CompileMode, Executor
from rltrain.backends.native.libraries import has_compiler
from rltrain.config.parsing import OPTIMIZER_KEYS, torch_options
from rltrain.config.schema import EXPLORATION_KEYS, Config, RaySettings
from rltrain.learning.model import Model
from rltrain.learning.optimizers import OptimizerSettings
from rltrain.policy.models import build_model, describe_model
from rltrain.replay.ring import check_fits
from rltrain.specs.spaces import EnvSpec, space_bytes
from rltrain.system.resources import check_memory
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import walk

log = logging.getLogger(__name__)

# An activation is kept for the backward pass, has a gradient, and is computed for the next state too.
_BYTES_PER_ACTIVATION = 16
# A round is held as it is collected, while it grows, and again as a rollout.
_COPIES_OF_A_ROUND = 3


def new_model(config: Config, spec: EnvSpec, has_masks: bool, device: str, policy: dict[str, Any] | None) -> Model:
    """`policy` is the saved one whose weights the model will get."""
    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = build_model(describe_model(config, spec, has_masks), spec, torch.device(device), policy)
    model.normalizer.swaps_goals = bool(config.buffer.hindsight)
    if spec.is_game and config.trainer.opponent == "self":
        model.agent.check_self_play()
    spread = isinstance(config.sampler, RaySettings) and config.sampler.exploration_spread
    if spread and not model.agent.hyperparameters(0, 0).keys() & EXPLORATION_KEYS:
        raise SettingError(
            "sampler.exploration_spread", f"is unused, since {config.agent.name} has no exploration rate."
        )
    optimizer = config.optimizer
    own = {name: optimizer.get(name) for name in OPTIMIZER_KEYS}
    settings = OptimizerSettings(kind=optimizer.cls, options=dict(torch_options(optimizer).arguments), **own)
    with optimizer.naming_errors():
        if not settings.is_traceable:
            # Otherwise torch would refuse a bad option only at the first update.
            settings.construct([torch.zeros(1, 1, requires_grad=True)])
        model.use_optimizer(settings)
    return model


def check_device(device: str) -> None:
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise SettingError("device", f"{device} is not there: torch sees {count} GPUs. Use device=cpu.")


def check_sizes(config: Config, model: Model) -> None:
    """Refuses sizes that are each within their range, and together need more memory than this machine has."""
    spec, trainer, buffer = model.spec, config.trainer, config.buffer
    mask_size = spec.mask_size if model.has_masks else 0
    transition = 2 * (space_bytes(spec.observation_space) + mask_size) + space_bytes(spec.agent_action_space) + 32
    steps = config.sampler.steps_per_collect * config.sampler.num_envs
    if not model.agent.is_on_policy:
        steps = min(steps, config.budget.length)
    per_step = _COPIES_OF_A_ROUND * transition + 16 * buffer.get("epochs", 0)
    check_memory("sampler.steps_per_collect", f"a round of {steps:,} steps", steps * per_step)
    units = sum(array.size for path, array in walk(model.arrays(optimizers=False)) if str(path[-1]).endswith("bias"))
    quantiles = getattr(model.agent, "quantiles", 1)
    per_row = 5 * transition + _BYTES_PER_ACTIVATION * quantiles * (units + quantiles)
    check_memory("trainer.batch_size", f"an update on {trainer.batch_size:,} transitions", trainer.batch_size * per_row)
    if isinstance(capacity := buffer.get("capacity"), int) and not config.is_offline:
        with buffer.naming_errors():
            check_fits(spec.observation_space, spec.agent_action_space, capacity, config.env.frame_stack, mask_size)


def compile_mode(config: Config) -> CompileMode:
    choice = config.trainer.compile
    return "eager" if choice == "eager" else "compiled" if choice and has_compiler() else "traced"


def build_executor(config: Config, model: Model, cleanup: contextlib.ExitStack) -> Executor:
    mode, trainer = compile_mode(config), config.trainer
    if trainer.compile is True and mode == "traced":
        log.warning("There is no C++ compiler (g++, clang++ or $CXX), so updates run traced, which is slower.")
    overlaps = bool(trainer.overlap) and config.can_overlap
    if not config.uses_gpu:
        return Executor(mode, overlaps=overlaps)
    if any(isinstance(part, torch.nn.RNNBase) for part in model.python_objects()):
        # cuDNN's RNNs give no gradients in evaluation mode, in which PPO learns and actors learn through critics.
        cleanup.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    executor = GpuExecutor(mode, torch.device(config.device), overlaps, trainer.tf32)
    cleanup.callback(executor.close)
    return executor
