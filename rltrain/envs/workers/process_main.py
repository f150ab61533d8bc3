"""The program that each worker process runs."""

import contextlib
import faulthandler
import signal
import sys

from rltrain.envs.workers.shard import Shard
from rltrain.system.processes import inherited
from rltrain.system.signals import signals_named
from rltrain.system.terminal import outlive_closed_output
from rltrain.utils.seeding import seed_globals


def serve() -> None:
    # Schedulers signal every process of a job, and the run still needs its envs in order to stop cleanly.
    for number in signals_named("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK"):
        signal.signal(number, lambda *_: None)
    outlive_closed_output()
    connection, (memory_descriptor, crash_descriptor) = inherited()
    faulthandler.enable(crash_descriptor, all_threads=False)
    with contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], seed = connection.recv()
        seed_globals(seed)
        shard = Shard(memory_descriptor, torch_seed=seed)
        command = ""
        while command != "close":
            command, arguments = connection.recv()
            connection.send(shard.run(command, arguments))


if __name__ == "__main__":
    serve()
