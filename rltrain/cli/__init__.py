"""The `rltrain` command. It imports little, so that help and refusals come quickly."""

import sys
from importlib import import_module

import yaml

from rltrain.config import CONF
from rltrain.logs.messages import show_messages
from rltrain.system import stopwatch
from rltrain.system.signals import Stopped
from rltrain.system.terminal import outlive_closed_output
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import load_libraries, search_current_folder

_COMMANDS = {
    "resume": "train.resume",
    "report": "report.report",
    "eval": "evaluate.evaluate",
    "record": "policies.record",
    "export": "policies.export",
}


def main() -> None:
    stopwatch.restart()
    outlive_closed_output()
    try:
        _run(sys.argv[1:])
    except (RltrainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except Stopped as stop:
        sys.exit(stop.status)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _run(arguments: list[str]) -> None:
    command = _COMMANDS[arguments.pop(0)] if arguments and arguments[0] in _COMMANDS else None
    if not command and {"--help", "-h"} & set(arguments):
        # Hydra would print the same, after seconds of listing every config.
        print(yaml.safe_load((CONF / "hydra/help/rltrain.yaml").read_text("utf-8"))["template"])
    elif "--version" in arguments:
        print("rltrain", import_module("importlib.metadata").version("rltrain"))
    else:
        search_current_folder()
        show_messages()
        module, function = (command or "train.train").split(".")
        load_libraries(f"rltrain.cli.{module}")
        getattr(import_module(f"rltrain.cli.{module}"), function)(arguments)
