"""A queue of native calls, which run with no Python between them, on this thread or on a second one."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.backends.native.calls import NativeCall
from rltrain.backends.native.draws import Draw
from rltrain.backends.native.libraries import load_libraries, runtime_source
from rltrain.utils.trees import Array

# About a tenth of a millisecond.
_SPINS = 4000
_FIELDS = ("start", "end", "failed", "state", "is_asleep", "spins", "mode", "has_work", "is_done", "acquire", "release")


class Job:
    """Its `calls` are made in turn, with the `inputs` as they were when it was added to a queue."""

    def __init__(self, calls: Sequence[NativeCall], inputs: Sequence[Array]) -> None:
        self._held = calls, inputs
        self._calls = np.array([(call.function, call.words.ctypes.data, 0) for call in calls], np.int64)
        self._inputs = np.array([(array.ctypes.data, array.nbytes) for array in inputs], np.int64)
        tables = self._calls, self._inputs
        self._words = np.array([t.ctypes.data + end for t in tables for end in (0, t.nbytes)], np.int64)
        self.address = ctypes.c_void_p(self._words.ctypes.data)
        self.queued_bytes = ctypes.sizeof(self.address) + sum(array.nbytes for array in inputs)
        self.errors = {self._calls[row:].ctypes.data: call.error for row, call in enumerate(calls)}


class _Fields(ctypes.Structure):
    """`Queue` in `queue.cpp`."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in _FIELDS)


class Queue:
    """After `post`, nothing else may be called, and no memory of its jobs touched, until `finish`."""

    def __init__(self) -> None:
        self._library, self._fields, self._jobs = _library(), _Fields(), list[Job]()
        self._address = ctypes.c_void_p(ctypes.addressof(self._fields))
        self._add = functools.partial(self._library.add_job, self._address)
        self._run = functools.partial(self._library.add_and_run, self._address)
        self._thread: threading.Thread | None = None
        self.is_posted = False

    def reserve(self, jobs: list[Job], length: int) -> None:
        """Makes room for `length` entries, each of which will be one of these `jobs`."""
        self._jobs, self._entries = jobs, np.zeros(length * max(job.queued_bytes for job in jobs), np.uint8)
        self._fields.start = self._fields.end = self._entries.ctypes.data

    def call_for(self, draw: Draw) -> NativeCall:
        address = ctypes.cast(self._library.draw, ctypes.c_void_p).value or 0
        return NativeCall(address, draw.words, RuntimeError("A draw cannot fail."), held=draw)

    def add(self, job: Job) -> None:
        self._add(job.address)

    def run(self, last: Job) -> None:
        """Makes the calls of all that was added and then of `last`. Raises the error of one that fails."""
        if failed := self._run(last.address):
            raise self._error_at(failed)

    def post(self, last: Job, may_spin: bool) -> None:
        """Has the second thread `run`. Spinning hands over sooner than sleeping, and suits only an idle core."""
        if not self._thread:
            self._start_thread()
        self.add(last)
        self.is_posted = True
        self._library.post_jobs(self._address, _SPINS * may_spin)

    def finish(self) -> None:
        if self.is_posted:
            failed, self.is_posted = self._library.finish_jobs(self._address), False
            if failed:
                raise self._error_at(failed)

    def close(self) -> None:
        """Ends the second thread, once it has done what was posted. A later `post` starts another."""
        if self._thread:
            self._library.close_queue(self._address)
            self._thread.join()
            self._thread, self.is_posted, self._fields.state = None, False, 0
            for lock in (self._fields.has_work, self._fields.is_done):
                _lock_function("release", None, ctypes.c_void_p)(lock)
                _lock_function("free", None, ctypes.c_void_p)(lock)

    def _error_at(self, address: int) -> Exception:
        return next(job.errors[address] for job in self._jobs if address in job.errors)

    def _start_thread(self) -> None:
        fields, allocate = self._fields, _lock_function("allocate", ctypes.c_void_p)
        acquire = _lock_function("acquire", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        fields.acquire = ctypes.cast(acquire, ctypes.c_void_p)
        fields.release = ctypes.cast(_lock_function("release", None, ctypes.c_void_p), ctypes.c_void_p)
        fields.has_work, fields.is_done = locks = allocate(), allocate()
        for lock in locks:
            acquire(lock, 1)
        thread = threading.Thread(target=self._serve, name="rltrain learner", daemon=True)
        thread.start()
        self._thread = thread

    def _serve(self) -> None:
        self._library.serve_queue(self._address)


def _lock_function(verb: str, *types: Any) -> Any:
    """One of CPython's, with this result and these arguments."""
    return ctypes.PYFUNCTYPE(*types)((f"PyThread_{verb}_lock", ctypes.pythonapi))


@functools.cache
def _library() -> ctypes.CDLL:
    (library,) = load_libraries("the runtime", [runtime_source()])
    library.add_and_run.restype = library.finish_jobs.restype = ctypes.c_void_p
    library.add_job.restype = library.post_jobs.restype = None
    return library
