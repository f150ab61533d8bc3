"""Builds a run's parts from its validated config, and restores them from its checkpoint."""

import contextlib
import copy
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rltrain.agents.model import Model
from rltrain.analysis.evaluation import own_randomness
from rltrain.analysis.parameters import settings_of
from rltrain.analysis.policy import read_policy
from rltrain.analysis.video import draw
from rltrain.cluster.connection import connect
from rltrain.cluster.settings import on_ray
from rltrain.collection import Collection, LocalCollection
from rltrain.config.components import Node, factory, target_of
from rltrain.config.derived import derive
from rltrain.config.models import build_model, check_layout, describe_model, load_weights
from rltrain.config.opponents import build_opponent
from rltrain.config.placement import build_buffer, build_executor, replay_bytes
from rltrain.config.samplers import build_camera, build_evaluator, build_filmed_core, start_sampler, without_hook
from rltrain.config.saved import config_text
from rltrain.envs.spaces import EnvSpec
from rltrain.errors import CheckpointError, EnvError, SettingError
from rltrain.replay.buffer import ReplayBuffer, load_kernels
from rltrain.runs.folder import RunFolder
from rltrain.sampling.sampler import DirectSampler
from rltrain.seeding import derive_seed
from rltrain.trainer import Record, Trainer
from rltrain.training import Training
from rltrain.trees import leaves

if TYPE_CHECKING:
    from rltrain.execution.lockstep import Seat

log = logging.getLogger(__name__)


def rehearse(config: Node) -> int:
    """Raises what would refuse this run, and returns about how many bytes it needs.

    An env's own failure is left for the run to meet and to log.
    """
    config = copy.deepcopy(config)
    derive(config, None)
    try:
        with contextlib.ExitStack() as cleanup:
            sampler, _, model = _build_parts(config, None, cleanup, may_use_device=False)
            # Gradients and the update's other temporaries are a few times the state.
            return replay_bytes(config, sampler.core) + 4 * sum(tensor.nbytes for tensor in leaves(model.state))
    except (EnvError, SettingError) as error:
        is_the_envs_own = getattr(error, "key", "") == "env.id" and isinstance(error.__cause__, Exception | SystemExit)
        is_mistyped = isinstance(error.__cause__, TypeError | ImportError | SyntaxError)
        if isinstance(error, SettingError) and (is_mistyped or not is_the_envs_own):
            raise
    return 0


def _build_parts(
    config: Node, checkpoint: dict[str, Any] | None, cleanup: contextlib.ExitStack, may_use_device: bool
) -> tuple[DirectSampler, Any, Model]:
    seed, trainer = config["seed"], config["trainer"]
    torch.set_num_threads(trainer["threads"])
    sampler = start_sampler(config, cleanup)
    core = sampler.core
    buffer = build_buffer(config, core, may_use_device)
    if core.spec.is_game:
        # Built here too, so that a wrong one is refused before the folder is touched.
        build_opponent("trainer.eval_opponent", trainer["eval_opponent"], core)
    if trainer["eval_video"]:
        if not hasattr(target_of("logger", config["logger"]), "log_gif"):
            raise SettingError("trainer.eval_video", "is unused, since the logger has no log_gif method.")
        with contextlib.ExitStack() as trial, own_randomness(seed):
            draw(build_filmed_core(config, trial, seed, "trainer.eval_video"), "trainer.eval_video")
    torch.manual_seed(derive_seed(seed, "weights"))
    model = build_model(describe_model(config, core.spec, core.has_masks), core.spec, torch.device(config["device"]))
    _load_policy(model, checkpoint, trainer["init_from"])
    return sampler, buffer, model


def build_trainer(
    config: Node,
    folder: RunFolder,
    checkpoint: dict[str, Any] | None,
    cleanup: contextlib.ExitStack,
    accept: Callable[[], None],
    sweep_values: dict[str, str],
    seat: "Seat | None",
) -> Trainer:
    """`accept` is called once no setting is left to refuse, before the folder is touched or anything is compiled."""
    seed, settings = config["seed"], factory("trainer", config["trainer"])()
    sampler, buffer, model = _build_parts(config, checkpoint, cleanup, may_use_device=not seat)
    if seat and settings.replay_on == "device":
        raise SettingError("trainer.replay_on", "cannot be device for fused jobs, whose replay stays on the host.")
    if on_ray(config):
        connect("sampler.address", config["sampler"]["address"], config)
    accept()

    def build_collection(random: np.random.Generator) -> Collection:
        if not on_ray(config):
            return LocalCollection(sampler, model, executor, random)
        from rltrain.cluster.collection import RayCollection

        section = without_hook(config["sampler"])
        return cleanup.enter_context(contextlib.closing(RayCollection(config, factory("sampler", section)(), model)))

    if isinstance(buffer, ReplayBuffer):
        load_kernels()
    executor = seat.take(build_executor(config)) if seat else build_executor(config)
    training = Training(settings, build_collection, buffer, model, executor, seed)
    evaluator = build_evaluator(config, model, executor, cleanup, settings.eval_episodes, seed)
    record = Record(execution=executor.ready())
    if checkpoint:
        record = _restore(training, checkpoint, record.execution)
    logger = factory("logger", config["logger"])(run_dir=folder.path, start_step=record.logged_step + 1)
    if hasattr(logger, "close"):
        cleanup.callback(logger.close)
    if hasattr(logger, "log_text"):
        logger.log_text(record.logged_step + 1, "config", config_text(config))
    if hasattr(logger, "log_settings") and not record.logged_step:
        logger.log_settings(sweep_values | settings_of(config))
    camera = None
    if settings.eval_video:
        with own_randomness(seed):
            camera = build_camera(config, model, executor, cleanup, seed, "trainer.eval_video")
    description = describe_model(config, model.spec, model.has_masks)
    return Trainer(training, evaluator, folder, [logger], record, description, config, camera)


def _load_policy(model: Model, checkpoint: dict[str, Any] | None, init_from: str | None) -> None:
    def load(policy: dict[str, Any]) -> None:
        check_layout(EnvSpec.from_json(policy["spec"]), model.spec, "The saved run")
        load_weights(model, policy)

    if checkpoint:
        if checkpoint["policy"]["has_masks"] != model.has_masks:
            raise CheckpointError("The env has gained or lost its action masks since this run was saved.")
        load(checkpoint["policy"])
    elif init_from:
        try:
            load(read_policy(init_from, best=False))
        except CheckpointError as error:
            raise SettingError("trainer.init_from", str(error)) from None


def _restore(training: Training, checkpoint: dict[str, Any], execution: str) -> Record:
    record = Record(**checkpoint["record"])
    reasons = training.load_state_dict(checkpoint["training"])
    log.info("Resuming from step %s.", f"{training.collection.env_steps:,}")
    if execution != record.execution:
        reasons.append(f"updates ran {record.execution}, and now run {execution}")
    elif training.executor.is_asynchronous:
        reasons.append("on a GPU, a checkpoint leaves out the lagging weights, late priorities and CUDA's generator")
    if reasons:
        log.warning("The resume is not exact: %s.", "; ".join(reasons))
        record.resume_exact, record.execution = False, execution
    return record
