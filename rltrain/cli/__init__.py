"""The `rltrain` command. It imports little, so that help and refusals come quickly."""

import sys
from importlib import import_module

import yaml

from rltrain.config.catalogue import CONF
from rltrain.logs.messages import show_messages
from rltrain.system.signals import Stopped
from rltrain.system.terminal import outlive_closed_output
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import search_current_folder

_COMMANDS = {"resume": "resume", "eval": "evaluate", "report": "report", "export": "export", "record": "record"}


def main() -> None:
    outlive_closed_output()
    try:
        status = _run(sys.argv[1:])
    except (RltrainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    except Stopped as stop:
        status = stop.status
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    if arguments in (["--help"], ["-h"]):
        # Hydra would print the same, after seconds of listing every config.
        print(yaml.safe_load((CONF / "hydra/help/rltrain.yaml").read_text("utf-8"))["template"])
        return 0
    if "--version" in arguments:
        print("rltrain", import_module("importlib.metadata").version("rltrain"))
        return 0
    search_current_folder()
    show_messages()
    command = _COMMANDS[arguments.pop(0)] if arguments and arguments[0] in _COMMANDS else "train"
    status: int = import_module(f"rltrain.cli.{command}").main(arguments)
    return status
