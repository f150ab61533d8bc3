"""The program that each worker process runs."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from multiprocessing.connection import Connection

from rltrain.sampling.shard import Shard
from rltrain.seeding import seed_globals

_PR_SET_PDEATHSIG = 1


def serve(connection_descriptor: int, memory_descriptor: int, crash_descriptor: int) -> None:
    if sys.platform == "linux":
        # An idle worker sees its pipe close. This also ends one that is stuck inside an env.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Schedulers signal every process of a job, and the run still needs its envs in order to stop cleanly.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    faulthandler.enable(crash_descriptor, all_threads=False)
    # A simulator that inherited the pipe would hide this process's death.
    os.set_inheritable(connection_descriptor, False)
    connection = Connection(connection_descriptor)
    shard = Shard(memory_descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], seed = connection.recv()
        seed_globals(seed)
        command = ""
        while command != "close":
            command, arguments = connection.recv()
            connection.send(shard.run(command, arguments))


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
