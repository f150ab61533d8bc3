"""Calls a function in a new interpreter, where users' modules have none of the state that they have in this one."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from rltrain.logs.messages import show_messages
from rltrain.system.processes import Child, inherited, signal_main_thread
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import load_libraries

T = TypeVar("T")

_SECONDS_TO_CLOSE = 10


def in_fresh_process(function: Callable[[], T], subject: str) -> T:
    """Returns once that process has ended. `function` must be picklable, and `subject` names it if the process dies."""
    child = Child(__name__, [])
    try:
        child.connection.send(sys.path)
        child.connection.send(function)
        result: T = child.connection.recv()
    except (EOFError, ConnectionError):
        raise RltrainError(f"The process of {subject} ended with status {child.wait(_SECONDS_TO_CLOSE)}.") from None
    except KeyboardInterrupt:
        # Ctrl-C does not reach a child, which must still close its env.
        with contextlib.suppress(ConnectionError):
            child.connection.send(None)
        raise
    finally:
        child.wait(_SECONDS_TO_CLOSE)
        child.kill()
    if isinstance(result, Exception):
        raise result
    return result


def _serve() -> None:
    connection, _ = inherited()
    sys.path[:] = connection.recv()
    show_messages()
    load_libraries("rltrain.run.evaluate")
    function = connection.recv()

    def interrupt_when_asked() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
            signal_main_thread(signal.SIGINT)

    threading.Thread(target=interrupt_when_asked, daemon=True).start()
    try:
        connection.send(function())
    except (RltrainError, OSError) as error:
        connection.send(error)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _serve()
