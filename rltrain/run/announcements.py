"""The lines that a job prints before and after training."""

import logging
from typing import TYPE_CHECKING, Any

from rltrain.backends.native.libraries import has_compiler
from rltrain.config.components import target_of
from rltrain.config.flat import buffer_option
from rltrain.sampler.games.outcomes import describe_rates, rates_among
from rltrain.storage.folder import held_out_text
from rltrain.utils.budget import budget_of, clock_of, length_of
from rltrain.utils.numbers import significant
from rltrain.utils.trees import leaves

if TYPE_CHECKING:
    from rltrain.sampler.core import DirectSamplerCore

log = logging.getLogger(__name__)

_SOURCES = {"per": "prioritized replay", "lap": "LAP replay", "uniform": "uniform replay", "rollout": "rollouts"}


def announce(config: dict[str, Any], core: "DirectSamplerCore | None", tuned: str | None, path: str) -> None:
    trainer, sampler = config["trainer"], config["sampler"]
    source = _SOURCES[buffer_option(config)]
    data, lengths = config["data"], [f"{trainer['total_steps']:,} steps"] if trainer["total_steps"] else []
    if data["updates"]:
        lengths.insert(0, f"{data['updates']:,} updates")
    log.info(
        "Training %s on %s for %s, from %s, with seed %d.",
        config["agent"]["_target_"].rpartition(".")[2], config["env"].get("id", config["env"]["_target_"]) or "data alone",
        " and then ".join(lengths), source, config["seed"],
    )  # fmt: skip
    mode = {True: "compiled" if has_compiler() else "traced", False: "traced"}.get(trainer["compile"], "eager")
    envs = f"{sampler['num_envs']}, with sampler={sampler['mode']}" if core else "none"
    log.debug("Envs: %s. Updates: %s, on %s.", envs, mode, config["device"])
    if core:
        _announce_env(config, core)
    if trainer["opponent"] != "self":
        log.debug("Opponent: %s.", trainer["opponent"])
    if trainer["stop_at_return"] is not None:
        log.debug("It stops early at an evaluation of %g (trainer.stop_at_return).", trainer["stop_at_return"])
    log.debug("Tuned settings: %s.", tuned or "none")
    log.debug("Folder: %s", path)
    progress = target_of("agent", config["agent"]).progress_when_extended
    lr_fraction = 1 - progress + progress * config["agent"].get("final_lr_fraction", 1)
    if budget_of(config) > trainer["schedule_steps"] and lr_fraction < 0.1:
        log.warning(
            "After step %s the learning rate stays at %g of agent.lr. For new schedules, use trainer.init_from.",
            f"{trainer['schedule_steps']:,}", lr_fraction,
        )  # fmt: skip
    if (
        trainer["updates_per_step"]
        and not data["updates"]
        and (trainer["total_steps"] - trainer["learning_starts"]) * trainer["updates_per_step"] < 1
    ):
        log.warning(
            "trainer.total_steps (%d) leaves no update after trainer.learning_starts (%d), "
            "so the run ends in warm-up and learns nothing.",
            trainer["total_steps"], trainer["learning_starts"],
        )  # fmt: skip


def _announce_env(config: dict[str, Any], core: "DirectSamplerCore") -> None:
    if core.spec.mask_size:
        log.debug("Action mask: %s.", f"from {core.traits.mask_source}" if core.has_masks else "none found")
    for warning in core.traits.warnings:
        log.warning("%s", warning)
    if not core.spec.actions.is_bounded and config["agent"]["_target_"].endswith(".Auto"):
        log.warning("The actions are unbounded, so auto tries only those from -1 to 1. env.action_bounds sets others.")


def conclude(config: dict[str, Any], summary: dict[str, Any], path: str) -> None:
    early = " early (trainer.stop_at_return=null would go on)" if clock_of(summary)[0] < budget_of(config) else ""
    log.info(
        "Finished%s: %s, after %s and %.1f s of training.",
        early, describe_score(summary, config["trainer"]["eval_episodes"]), length_of(summary),
        summary["train_seconds"],
    )  # fmt: skip
    if "success_rate" in summary:
        log.info("Success rate: %.1f%%.", 100 * summary["success_rate"])
    if rates := rates_among(summary):
        log.info("%s", describe_rates(rates, config["trainer"]["eval_opponent"]))
    log.debug("Folder: %s", path)
    if "rltrain.TensorBoardLogger" in leaves(config["logger"]):
        log.debug("Curves: tensorboard --logdir %s", path)


def describe_score(summary: dict[str, Any], episodes: int | None = None) -> str:
    if summary.get("score_source") == "none":
        return f"no score, since there is no env to evaluate in{held_out_text(summary)}"
    if summary["eval_return"] is None:
        return "no score, since no training episode has ended"
    score = f"score {significant(summary['eval_return'])}"
    if summary.get("score_source") == "training":
        return f"{score} (the recent training return, with no evaluation)"
    return f"{score} ({episodes}-episode evaluation)" if episodes else score
