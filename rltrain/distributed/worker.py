"""What actors and a sweep's tasks share: starting a Ray worker, and reporting its failure."""

import contextlib
import os
import textwrap

from rltrain.system.files import HOME_VARIABLE
from rltrain.utils.imports import search_current_folder

REAL_HOME, USERS_FOLDER = "RLTRAIN_REAL_HOME", "RLTRAIN_USERS_FOLDER"


def enter_worker() -> None:
    if REAL_HOME in os.environ:
        os.environ[HOME_VARIABLE] = os.environ.pop(REAL_HOME)
    # On a node that has the user's folder, relative paths start from it. Shipped modules still come first.
    with contextlib.suppress(OSError):
        os.chdir(os.environ.get(USERS_FOLDER, "."))
    search_current_folder()


def last_line(error: Exception) -> str:
    """Ray's long messages end with the cause."""
    return textwrap.shorten(str(error).strip().splitlines()[-1], 200)
