"""The program that each worker process runs."""

import contextlib
import faulthandler
import os
import signal
import sys
from multiprocessing.connection import Connection

from rltrain.base.seeding import seed_globals
from rltrain.envs.workers.shard import Shard
from rltrain.system.terminal import outlive_closed_output


def serve(connection_descriptor: int, memory_descriptor: int, crash_descriptor: int) -> None:
    # Schedulers signal every process of a job, and the run still needs its envs in order to stop cleanly.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    outlive_closed_output()
    faulthandler.enable(crash_descriptor, all_threads=False)
    # A simulator that inherited the pipe would hide this process's death.
    os.set_inheritable(connection_descriptor, False)
    connection = Connection(connection_descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], seed = connection.recv()
        seed_globals(seed)
        shard = Shard(memory_descriptor, torch_seed=seed)
        command = ""
        while command != "close":
            command, arguments = connection.recv()
            connection.send(shard.run(command, arguments))


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
