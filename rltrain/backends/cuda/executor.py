"""Runs each program as one CUDA graph.

torch's CPU backend has streams and events that do nothing, so all of this but the capture is tested there too.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rltrain.backends.cuda.transfers import Download, Upload
from rltrain.backends.executor import CompileMode, Executor
from rltrain.backends.steps import Program, Role, Step, restored, run_in_turn
from rltrain.utils.errors import describe
from rltrain.utils.trees import Tree, tree_map

if TYPE_CHECKING:
    from rltrain.backends.tracing import Trace

log = logging.getLogger(__name__)

_WARM_UP_RUNS = 3


@functools.cache
def _streams(device: torch.device) -> tuple[Any, Any, Any]:
    """Shared by the jobs of a sweep, since each stream keeps a cuBLAS workspace for good."""
    backend = torch.get_device_module(device)
    return backend.current_stream(), backend.Stream(), backend.Stream()


@contextlib.contextmanager
def _quiet_inductor() -> Iterator[None]:
    """Its advice is about torch settings that `trainer.tf32` and this module own. A failure still raises."""
    logger = logging.getLogger("torch._inductor")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


class GpuExecutor(Executor):
    """A learning program's results reach the host one call late, so the host need not wait for the device."""

    unsaved_state = ("on a GPU, a checkpoint leaves out the late priorities and CUDA's generator",)

    def __init__(self, mode: CompileMode, device: torch.device, overlaps: bool, tf32: bool) -> None:
        super().__init__(mode, device, overlaps)
        self.captured_programs = 0
        self._graphs: list[torch.cuda.CUDAGraph] = []
        """Kept until `close`, even when no longer run: destroying one frees the cuBLAS workspace that others use."""
        self._backend: Any = torch.get_device_module(device)
        self._backend.set_device(device.index or 0)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        self._main, self._side, self._capturing = _streams(device)
        self._compiled: dict[str, Callable[..., object]] = {}

    def bind(self, role: Role, *steps: Step, number: int = 0) -> Program:
        """The steps run in turn, with one copy to the device before them and one back after."""
        upload = Upload([tensor for step in steps for tensor in step.on_host(step.inputs)], self.device)
        results = [tensor for step in steps for tensor in step.on_host(step.outputs)]
        download = Download(results, self.device, is_late=role == "learning")
        upload()
        moved = [step.moved(upload.twins, download.twins) for step in steps]
        stream = self._side if role == "acting" and self.overlaps else self._main
        # Graphs captured on one stream share cuBLAS's workspace, so they must not run at the same time.
        programs, traces = zip(*(self._prepare(role, step) for step in moved), strict=True)
        run = self._as_one(programs, traces, self._side if stream is self._side else self._capturing)
        run = self._supervised(role, number, moved, run, traces)
        self._backend.synchronize()

        def program() -> None:
            with self._backend.stream(stream):
                upload()
                run()
                download()
            if role == "publishing":
                self._side.wait_stream(self._main)

        return program

    def weights_for_acting(self, weights: Tree) -> tuple[Tree, Program]:
        if not self.overlaps:
            return super().weights_for_acting(weights)
        own = tree_map(torch.clone, weights)
        copying = Step("publishing", lambda newest: newest, {"newest": weights}, own, (weights, own))
        return own, self.bind("publishing", copying)

    def output_for(self, indices: Tensor) -> Tensor:
        return torch.full_like(indices, -1)

    def close(self) -> None:
        """Destroys the graphs now. Left to the collector, they would go while a sweep's next job runs its own."""
        # After a fault on the device every call raises, and the first has been reported.
        with contextlib.suppress(RuntimeError):
            self._backend.synchronize()
        self._graphs.clear()

    def _as_one(self, programs: Sequence[Program], traces: Sequence["Trace | None"], stream: Any) -> Program:
        run = functools.partial(run_in_turn, programs)
        if not all(traces):
            return run
        with contextlib.ExitStack() as trial:
            trial.enter_context(torch.random.fork_rng(devices=[]))
            hosts_generator = torch.get_rng_state()
            for recorded in filter(None, traces):
                trial.enter_context(restored(recorded.written))
            trial.callback(self._backend.synchronize)
            self._backend.synchronize()
            # The first runs set up libraries and pick kernels, which a capture forbids.
            with self._backend.stream(stream):
                for _ in range(_WARM_UP_RUNS):
                    run()
            draws_on_host = not torch.equal(hosts_generator, torch.get_rng_state())
        if self.device.type != "cuda":
            return run
        if draws_on_host:
            self._notice("Running with no CUDA graph, which is slower. One would freeze numbers drawn on the host.")
            return run
        try:
            return self._capture(run, stream)
        except RuntimeError as error:
            self._notice(f"Running with no CUDA graph, which is slower. Capturing one failed: {describe(error)}")
            return run

    def _capture(self, run: Program, stream: Any) -> Program:
        position = len(self._graphs)
        self._graphs.append(torch.cuda.CUDAGraph())
        # A capture that fails does not put the current stream back by itself.
        with self._backend.stream(self._main), torch.cuda.graph(self._graphs[position], stream=stream):
            run()
        self.captured_programs += 1

        # A graph holds addresses alone. Holding `run` keeps the tensors behind them alive.
        def replay(_captured: Program = run) -> None:
            self._graphs[position].replay()

        return replay

    def _compile(self, name: str, recorded: "Trace") -> Program:
        if (key := recorded.fingerprint()) not in self._compiled:
            log.info("Compiling %s.", name)
            # Inductor's own random numbers would make dropout differ from eager's.
            self._compiled[key] = torch.compile(
                recorded.as_module(), fullgraph=True, dynamic=False, options={"fallback_random": True}
            )
        replay = recorded.as_function(self._compiled[key])
        with restored(recorded.written), _quiet_inductor():
            replay()
        return replay

    def _interpret(self, recorded: "Trace") -> Program:
        return recorded.as_function()
