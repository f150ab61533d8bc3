"""Readies a joblib worker. Where there is a fork server, every worker starts as a copy of what this leaves there."""

import importlib
import signal

from rltrain.sweeps.worker import must_stop
from rltrain.system.signals import stop_signals
from rltrain.system.terminal import outlive_closed_output
from rltrain.utils.imports import load_libraries

# Between jobs a signal is only noted: a worker that died of it would take the others along before they had saved.
for number in stop_signals():
    signal.signal(number, lambda *_: must_stop.set())
outlive_closed_output()

load_libraries("rltrain.run.assembly")
importlib.import_module("rltrain.replay.buffer").load_kernels()
importlib.import_module("rltrain.config.hydra_app").allow_own_launcher_configs()
