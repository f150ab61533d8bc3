"""Turns a step into a program, in the fastest way that works for it."""

import logging
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch

from rltrain.errors import RltrainError, describe
from rltrain.execution.compiler import compile_trace
from rltrain.execution.interpreter import interpret
from rltrain.execution.steps import HOT_ROLES, Program, Role, Step
from rltrain.execution.tracing import Trace, UntraceableError, trace
from rltrain.trees import Tree, tree_map

log = logging.getLogger(__name__)

Way: TypeAlias = Literal["eager", "traced", "compiled"]


class Executor:
    """For one job on the CPU."""

    is_asynchronous = False
    """If so, what a learning program hands to the host is that of its previous call."""
    overlaps = False
    """If so, acting runs beside learning, and needs weights of its own."""
    jobs = 1
    """How many share this process."""

    def __init__(self, way: Way, device: torch.device | None = None) -> None:
        self.way, self.device = way, device or torch.device("cpu")
        self.compiled_programs = 0
        self._notices: set[str] = set()

    def call(self, function: Callable[..., Tree], inputs: Tree) -> Tree:
        """Runs `function(**inputs)` once, eagerly."""
        return function(**tree_map(lambda tensor: tensor.to(self.device), inputs))

    def bind(self, role: Role, *steps: Step) -> Program:
        (step,) = steps
        return self._prepare(role, step)

    def ready(self) -> str:
        """Call once every step is bound. Names all that sets the last bits of the results."""
        hardware = torch.backends.cpu.get_cpu_capability() if self.device.type == "cpu" else self.device.type
        return f"{'compiled' if self.compiled_programs else 'uncompiled'} by torch {torch.__version__} on {hardware}"

    def _prepare(self, role: Role, step: Step) -> Program:
        if self.way == "eager":
            return step.run_eagerly
        # How a program was prepared must leave no mark on the run's random numbers.
        with torch.random.fork_rng(devices=[]):
            try:
                recorded = trace(step.writes)
                if self.way == "compiled" and role in HOT_ROLES:
                    try:
                        program = self._compile(step.name, recorded)
                        self.compiled_programs += 1
                        return program
                    except Exception as error:
                        self._notice(f"Running {step.name} traced, since compiling failed: {describe(error)}")
                return self._interpret(recorded)
            except UntraceableError as reason:
                self._notice(f"Running eagerly, which is slower. The network or agent cannot be traced: {reason}.")
            except RltrainError:
                raise
            except Exception as error:
                self._notice(f"Running eagerly, which is slower. Tracing failed: {describe(error)}")
        return step.run_eagerly

    def _compile(self, name: str, recorded: Trace) -> Program:
        return compile_trace(name, recorded)

    def _interpret(self, recorded: Trace) -> Program:
        return interpret(recorded)

    def _notice(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            log.warning("%s", message.splitlines()[0])
