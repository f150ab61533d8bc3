"""The lines that a job prints before and after training."""

import logging
from dataclasses import replace
from typing import Any

import torch

from rltrain.config.comparing import buffer_option
from rltrain.config.conflicts import conflicts_in
from rltrain.config.schema import Config
from rltrain.report.limits import describe_limit
from rltrain.run.model import compile_mode
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.games.match import describe_rates, rates_among
from rltrain.specs.team import Team
from rltrain.storage.folder import describe_score
from rltrain.training.support import announce_support
from rltrain.utils.budget import length_of

log = logging.getLogger(__name__)

_SOURCES = {"per": "prioritized replay", "lap": "LAP replay", "uniform": "uniform replay", "rollout": "rollouts"}
_REASONS = {
    "steps": "",
    "return": " early (trainer.stop_at_return=null would go on)",
    "time": " within trainer.max_time",
    "plateau": ", since the score had stopped improving",
    "ceiling": " at the ceiling of trainer.total_steps=auto",
}


def announce(config: Config, core: DirectSamplerCore | None, tuned: str | None, path: str) -> None:
    trainer, sampler, budget, data_updates = config.trainer, config.sampler, config.budget, config.data.updates
    length = f"{data_updates:,} updates and then {budget}" if data_updates and not config.is_offline else budget
    log.info(
        "Training %s on %s for %s, from %s, with seed %d.",
        config.agent.name, config.env.get("id", config.env.target) or "data alone", length,
        _SOURCES[buffer_option(config.buffer.arguments)], config.seed,
    )  # fmt: skip
    envs = f"{sampler.num_envs}, with sampler={sampler.mode}" if core else "none"
    log.debug("Envs: %s. Updates: %s, on %s.", envs, compile_mode(config), config.device)
    if core:
        _announce_env(config, core)
    if trainer.opponent != "self":
        log.debug("Opponent: %s.", trainer.opponent)
    if trainer.stop_at_return is not None:
        log.debug("It stops early at an evaluation of %g (trainer.stop_at_return).", trainer.stop_at_return)
    log.debug("Tuned settings: %s.", tuned or "none")
    log.debug("Folder: %s", path)
    is_gpu_idle = "device" in config.derived and torch.cuda.device_count()
    if is_gpu_idle and not any(conflicts_in(replace(config, device="cuda"), core.spec if core else None)):
        log.debug("This machine's GPU stays idle. device=cuda would use it.")
    progress = config.agent.cls.progress_when_extended
    lr_fraction = 1 - progress + progress * config.agent.get("final_lr_fraction", 1)
    if budget.outlasts_schedules and lr_fraction < 0.1:
        log.warning(
            "After step %s the learning rate stays at %g of agent.lr. It decays over trainer.schedule_steps.",
            f"{budget.schedule_length:,}", lr_fraction,
        )  # fmt: skip
    # `--finish` ends the warm-up itself.
    needs_warm_up = trainer.updates_per_step and not (data_updates or budget.schedule_ends)
    if needs_warm_up and not trainer.replay_updates_by(budget.length):
        log.warning(
            "trainer.total_steps (%d) leaves no update after trainer.learning_starts (%d), "
            "so the run ends in warm-up and learns nothing.",
            budget.length, trainer.learning_starts,
        )  # fmt: skip


def _announce_env(config: Config, core: DirectSamplerCore) -> None:
    if core.spec.is_team:
        groups = ", ".join(f"[{', '.join(group)}]" for group in Team(core.spec).groups)
        log.info(
            "The agents cooperate: the score is the sum of their returns. Each acts on its own observation, and "
            "shares weights within its group: %s.", groups,
        )  # fmt: skip
    elif core.spec.mask_size:
        log.debug("Action mask: %s.", f"from {core.traits.mask_source}" if core.has_masks else "none found")
    for warning in core.traits.warnings:
        log.warning("%s", warning)
    if not core.spec.actions.is_bounded and config.agent.name == "Auto":
        log.warning("The actions are unbounded, so auto tries only those from -1 to 1. env.action_bounds sets others.")


def conclude(config: Config, summary: dict[str, Any], path: str) -> None:
    log.info(
        "Finished%s: %s, after %s and %.1f s of training.",
        _REASONS[summary["stop_reason"]], describe_score(summary, config.trainer.eval_episodes), length_of(summary),
        summary["train_seconds"],
    )  # fmt: skip
    for key, verdict in summary.get("limits", {}).items():
        log.log(logging.INFO if verdict["met"] else logging.WARNING, "%s", describe_limit(key, verdict))
    if overrides := summary["repeat_overrides"]:
        is_exact = summary["resume_exact"] and not (config.on_ray or config.uses_gpu)
        log.info("To repeat it %s, add: %s", "bit for bit" if is_exact else "in steps", " ".join(overrides))
    if summary["score_source"] == "none":
        announce_support(summary.get("held_out", {}))
    if "success_rate" in summary:
        log.info("Success rate: %.1f%%.", 100 * summary["success_rate"])
    if rates := rates_among(summary):
        log.info("%s", describe_rates(rates, config.trainer.eval_opponent))
    log.debug("Folder: %s", path)
    if any(logger.target == "rltrain.TensorBoardLogger" for logger in config.loggers):
        log.debug("Curves: tensorboard --logdir %s", path)
