"""The `logger` section: one logger's node, or a node under the name of each of several."""

import contextlib
import functools
from typing import Any

from rltrain.config.components import Node, clean, factory, target_of
from rltrain.config.flat import settings_of
from rltrain.config.saved import config_text
from rltrain.logs.loggers import Logger
from rltrain.logs.trackers import Tracker
from rltrain.storage.folder import RunFolder
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import require_extra


def logger_nodes(section: Any) -> dict[str, Node]:
    """By their keys."""
    if isinstance(section, dict) and section and "_target_" not in section:
        return {f"logger.{name}": node for name, node in section.items()}
    return {"logger": section}


def validate_loggers(section: Any) -> None:
    for key, node in logger_nodes(section).items():
        clean(key, node, ("run_dir", "start_step"))
        if not hasattr(target := target_of(key, node), "log"):
            raise SettingError(f"{key}._target_", f"{node['_target_']} is no class with a log method.")
        if node["_target_"].startswith("rltrain.") and hasattr(target, "extra"):
            require_extra(target.extra, "logger", target.extra)


def build_loggers(
    config: Node, folder: RunFolder, logged_step: int, sweep_values: dict[str, str], cleanup: contextlib.ExitStack
) -> list[Logger]:
    loggers = []
    for key, node in logger_nodes(config["logger"]).items():
        logger = factory(key, node)(run_dir=folder.path, start_step=logged_step + 1)
        if hasattr(logger, "close"):
            cleanup.callback(logger.close)
        if hasattr(logger, "log_status"):
            cleanup.push(functools.partial(_log_status, logger))
        if hasattr(logger, "log_text"):
            logger.log_text(logged_step + 1, "config", config_text(config))
        # A tracker may have been out of reach at the first start.
        if hasattr(logger, "log_settings") and (not logged_step or isinstance(logger, Tracker)):
            logger.log_settings(sweep_values | settings_of(config))
        loggers.append(logger)
    return loggers


def _log_status(logger: Any, kind: type[BaseException] | None, *_: Any) -> None:
    if kind is None:
        logger.log_status("finished")
        return
    # The run's own failure is the one to report.
    with contextlib.suppress(Exception):
        logger.log_status("failed" if issubclass(kind, Exception) else "interrupted")
