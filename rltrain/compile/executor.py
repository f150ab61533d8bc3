"""Turns a step into a program, in the fastest way that works for it.

The modules that use torch's private names are imported only where a failure leads to a slower way.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor

from rltrain.base.errors import RltrainError, describe
from rltrain.base.trees import Tree, tree_map
from rltrain.compile.native.libraries import compiler_version
from rltrain.compile.purity import Purity
from rltrain.compile.steps import HOT_ROLES, Program, Role, Step, UntraceableError
from rltrain.compile.torch_settings import own_torch_settings

if TYPE_CHECKING:
    from rltrain.compile.native.emission import Kernel
    from rltrain.compile.tracing import Trace

log = logging.getLogger(__name__)

CompileMode: TypeAlias = Literal["eager", "traced", "compiled"]


class Executor:
    """For the CPU."""

    unsaved_state: Sequence[str] = ()
    """What a checkpoint leaves out, as reasons why a resume is not exact."""

    def __init__(self, mode: CompileMode, device: torch.device | None = None) -> None:
        self.mode, self.device = mode, device or torch.device("cpu")
        self.compiled_programs = 0
        self._notices: set[str] = set()
        self._purity = Purity()
        self._kernels: dict[Kernel, int] = {}

    @own_torch_settings()
    def dry_run(self, function: Callable[..., Tree], inputs: Tree, owners: Sequence[Any]) -> Tree:
        """Runs `function(**inputs)` once, eagerly and on copies. Call it before `bind`, whose checks it sets up.

        `owners` are the long-lived objects whose methods the function calls.
        """
        copies = tree_map(lambda tensor: tensor.to(self.device, copy=True), inputs)
        with contextlib.nullcontext() if self.mode == "eager" else self._purity.observing(owners):
            return function(**copies)

    def run_eagerly(self, reason: str) -> None:
        """From now on. `reason` is a sentence or two."""
        if self.mode != "eager":
            self.mode = "eager"
            log.warning("Running eagerly, which is slower. %s", reason)

    def bind(self, role: Role, *steps: Step) -> Program:
        (step,) = steps
        return self._guarded(self._prepare(role, step), step.run_eagerly)

    def weights_for_acting(self, weights: Tree) -> tuple[Tree, Program]:
        """The weights that exploration reads, and the program that brings them up to date."""
        return weights, lambda: None

    def output_for(self, indices: Tensor) -> Tensor:
        """Where a learning program says which transitions its TD errors belong to."""
        return indices

    def ready(self) -> str:
        """Call once every step is bound. Names all that sets the last bits of the results."""
        hardware = torch.backends.cpu.get_cpu_capability() if self.device.type == "cpu" else self.device.type
        if self.compiled_programs and self.device.type == "cpu":
            return f"compiled by {compiler_version()} with torch {torch.__version__} on {hardware}"
        # TorchScript adds a bias after its product, which in a wide layer rounds differently from eager.
        way = "compiled" if self.compiled_programs else "eagerly" if self.mode == "eager" else "uncompiled"
        return f"{way} by torch {torch.__version__} on {hardware}"

    def _is_pure(self) -> bool:
        if not self._purity.holds():
            self.run_eagerly(
                f"A trace runs no Python, and {self._purity.problem}. For full speed, keep what changes in the agent's "
                "state, in its hyperparameters(), or in a module's buffers."
            )
        return self.mode != "eager"

    def _guarded(self, fast: Program, eager: Program) -> Program:
        if not self._purity.has_users_code:
            return fast
        return lambda: fast() if self._is_pure() else eager()

    @own_torch_settings()
    def _prepare(self, role: Role, step: Step) -> Program:
        if not self._is_pure():
            return step.run_eagerly
        # How a program was prepared must leave no mark on the run's random numbers.
        with torch.random.fork_rng(devices=[]), step.inputs_kept():
            try:
                from rltrain.compile.tracing import trace

                recorded = trace(step.writes)
                if self.mode == "compiled" and role in HOT_ROLES:
                    try:
                        program = self._compile(step.name, recorded)
                        self.compiled_programs += 1
                        return program
                    except Exception as error:
                        self.mode = "traced"
                        self._notice(
                            f"Running traced, which is slower. Compiling {step.name} failed: {describe(error)}"
                        )
                return self._interpret(recorded)
            except UntraceableError as reason:
                self.run_eagerly(
                    f"The network or agent cannot be traced: {reason}. For full speed, keep values in tensors, choose with torch.where, and give torch.distributions validate_args=False."
                )
            except RltrainError:
                raise
            except Exception as error:
                self.run_eagerly(f"Tracing failed: {describe(error).splitlines()[0]}")
        return step.run_eagerly

    def _compile(self, name: str, recorded: "Trace") -> Program:
        from rltrain.compile.native.program import compile_trace

        return compile_trace(name, recorded, self._kernels)

    def _interpret(self, recorded: "Trace") -> Program:
        from rltrain.compile.interpreter import interpret

        return interpret(recorded)

    def _notice(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            log.warning("%s", message.splitlines()[0])
