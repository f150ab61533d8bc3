"""Turns a step into a program, in the fastest way that works for it.

The modules that use torch's private names are imported only where a failure leads to a slower way.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor

from rltrain.backends.checks import Check, Progress
from rltrain.backends.comparison import Comparison
from rltrain.backends.native.libraries import compiler_target, compiler_version
from rltrain.backends.steps import HOT_ROLES, Program, Role, Step, UntraceableError, restored, run_in_turn
from rltrain.backends.torch_settings import own_torch_settings
from rltrain.inspection.guards import Guards
from rltrain.utils.errors import RltrainError, describe
from rltrain.utils.trees import Tree, leaves, tree_map

if TYPE_CHECKING:
    from rltrain.backends.tracing import Trace

log = logging.getLogger(__name__)

CompileMode: TypeAlias = Literal["eager", "traced", "compiled"]
Shortcut: TypeAlias = tuple[Program | None, Callable[[], bool]]


class Executor:
    """For the CPU. Each fast program is compared with eager on its first calls, and now and then after those."""

    unsaved_state: Sequence[str] = ()
    """What a checkpoint leaves out, as reasons why a resume is not exact."""

    def __init__(self, mode: CompileMode, device: torch.device | None = None, overlaps: bool = False) -> None:
        """If it `overlaps`, exploration has its own copy of the weights, so that it can go on during updates."""
        self.mode, self.device, self.overlaps = mode, device or torch.device("cpu"), overlaps
        self.compiled_programs = 0
        self.updates = 0
        """How many are done, so that a mismatch can name those in doubt."""
        self.updates_in_doubt: list[list[int]] = []
        """The first and the last, for each mismatch that was found late."""
        self._checks: dict[str, Check] = {}
        self._shortcuts: dict[str, Shortcut] = {}
        self._published: list[tuple[Tensor, memoryview, memoryview]] = []
        self._eager_reason: str | None = None
        self._has_mismatch = False
        self._notices: set[str] = set()
        self._guards = Guards()
        self._kernels: dict[str, int] = {}

    @own_torch_settings()
    def dry_run(self, function: Callable[..., Tree], inputs: Tree, owners: Sequence[Any]) -> Tree:
        """Runs `function(**inputs)` once, eagerly and on copies. Call it before `bind`, whose checks it sets up.

        `owners` are the long-lived objects whose methods the function calls.
        """
        copies = tree_map(lambda tensor: tensor.to(self.device, copy=True), inputs)
        with contextlib.nullcontext() if self.mode == "eager" else self._guards.observing(owners):
            return function(**copies)

    def run_eagerly(self, reason: str) -> None:
        """From now on. `reason` is a sentence or two."""
        if self.mode != "eager":
            self.mode, self._eager_reason = "eager", reason
            log.warning("Running eagerly, which is slower. %s", reason)

    def bind(self, role: Role, *steps: Step, number: int = 0) -> Program:
        """`number` tells apart the programs of one role. Binding it again replaces the earlier one."""
        (step,) = steps
        program, recorded = self._prepare(role, step)
        if role == "acting" and recorded and not self._guards.has_users_code:
            # Target networks and critics are most of the weights. A user's code might come to read them after all.
            read = set(map(id, recorded.tensors))
            self._published = [entry for entry in self._published if id(entry[0]) in read]
        return self._supervised(role, number, steps, program, [recorded])

    def shortcut(self, role: Role, number: int) -> Shortcut:
        """A bound program with no supervision, and a function that says whether that may make the next call, and counts it."""
        return self._shortcuts.get(f"{role} {number}", (None, bool))

    @property
    def can_defer_calls(self) -> bool:
        """Whether users' code may run between a program's `shortcut` and its call, since it can change none of its inputs."""
        return not self._guards.watches_arrays

    def weights_for_acting(self, weights: Tree) -> tuple[Tree, Program]:
        """The weights that exploration reads, and the program that brings them up to date."""
        if not self.overlaps:
            return weights, lambda: None
        own = tree_map(torch.clone, weights)
        pairs = zip(leaves(own), leaves(weights), strict=True)
        self._published = [(copy, _bytes_of(copy), _bytes_of(newest)) for copy, newest in pairs]

        def publish() -> None:
            for _, copy, newest in self._published:
                copy[:] = newest

        return own, publish

    def output_for(self, indices: Tensor) -> Tensor:
        """The tensor into which a learning program writes the replay indices of the TD errors that it returns."""
        return indices

    def ready(self) -> str:
        """Call once every step is bound. Describes the compiler and hardware, on which the results' last bits depend."""
        hardware = torch.backends.cpu.get_cpu_capability() if self.device.type == "cpu" else self.device.type
        if self.compiled_programs and self.device.type == "cpu":
            hardware += f" (target {compiler_target()})"
            return f"compiled by {compiler_version()} with torch {torch.__version__} on {hardware}"
        # TorchScript adds a bias after its product, which in a wide layer rounds differently from eager.
        way = "compiled" if self.compiled_programs else "eagerly" if self.mode == "eager" else "uncompiled"
        return f"{way} by torch {torch.__version__} on {hardware}"

    def check_last_updates(self) -> None:
        """Call at a run's end, so that no update is left after the last check. It changes no tensor."""
        for key, check in self._checks.items():
            if key.startswith("learning") and check.has_unchecked_inputs and self.mode != "eager":
                # The newest weights never met this batch in training, so it is no fault if eager fails on the pair.
                with contextlib.suppress(Exception):
                    self._passes(check, "learning", is_call=False)

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": {key: dataclasses.asdict(check.progress) for key, check in self._checks.items()},
            "traces": {key: check.comparison.fingerprint for key, check in self._checks.items()},
            "eager_reason": self._eager_reason,
            "has_mismatch": self._has_mismatch,
            "updates_in_doubt": self.updates_in_doubt,
        }

    def load_state_dict(self, state: dict[str, Any] | None, is_exact: bool) -> None:
        """A program keeps its schedule of checks only if the resume is exact and its trace is unchanged."""
        if not state:
            return
        self.updates_in_doubt = [list(updates) for updates in state["updates_in_doubt"]]
        if is_exact:
            for key, check in self._checks.items():
                if state["traces"].get(key) == check.comparison.fingerprint:
                    check.progress, check.last_free_call = Progress(**state["progress"][key]), 0
            if state["eager_reason"]:
                self._has_mismatch = state["has_mismatch"]
                self.run_eagerly(state["eager_reason"])

    def _is_pure(self) -> bool:
        if not self._guards.hold():
            self.run_eagerly(
                f"A trace runs no Python, and {self._guards.problem}. For full speed, keep what changes in the agent's "
                "state, in its hyperparameters(), or in a module's buffers."
            )
        return self.mode != "eager"

    def _supervised(
        self, role: Role, number: int, steps: Sequence[Step], fast: Program, recorded: Sequence["Trace | None"]
    ) -> Program:
        """Runs `fast` for as long as the guards hold and it agrees with eager, and the steps eagerly from then on."""
        eager = functools.partial(run_in_turn, [step.run_eagerly for step in steps])
        traces = [trace for trace in recorded if trace]
        if len(traces) < len(steps):
            return eager
        main = next((step for step in steps if step.data is not None), steps[0])
        check = Check(
            main.name,
            Comparison(fast, steps, traces, role == "learning", self.device),
            main.inputs if main.data is None else main.data,
            first_checks=2 if role == "learning" else 4,
        )
        has_guards = self._guards.has_users_code

        def program() -> None:
            if self._has_mismatch or check.has_failed or (has_guards and not self._is_pure()):
                eager()
            elif check.skips() or not check.is_due():
                fast()
            elif not self._passes(check, role, is_call=True):
                eager()

        if role != "scoring":
            self._checks[f"{role} {number}"] = check
            self._shortcuts[f"{role} {number}"] = (
                fast,
                (lambda: self._is_pure() and check.skips()) if has_guards else check.skips,
            )
        return program

    def _passes(self, check: Check, role: Role, is_call: bool) -> bool:
        """If it passes and `is_call`, the fast program has made that call. Otherwise nothing has changed."""
        progress, check.has_unchecked_inputs = check.progress, False
        problem = check.comparison.mismatch(applies=is_call)
        if problem is None:
            if is_call:
                progress.checked_call, progress.checked_update = progress.calls, self.updates + (role == "learning")
            return True
        check.has_failed = True
        reason = f"The fast program for {check.name} does not match eager: {problem}."
        unchecked, first = progress.calls - is_call - progress.checked_call, progress.checked_update + 1
        if not unchecked:
            reason += " No wrong result was used."
        elif role == "scoring" or first > self.updates:
            reason += f" Its last {unchecked} calls were not checked, and are in doubt."
        else:
            self.updates_in_doubt.append([first, self.updates])
            reason += f" Updates {first} to {self.updates} are in doubt. To rule them out, train anew with trainer.compile=eager."
        if role == "scoring":
            # Evaluating must not change what is learned, even in the last bits.
            self._notice(f"Evaluating eagerly, which is slower. {reason}")
        else:
            self._has_mismatch, self._eager_reason, self.mode = True, reason, "eager"
            for other in self._checks.values():
                other.last_free_call = 0
            self._notice(f"Running eagerly, which is slower. {reason}")
        return False

    @own_torch_settings()
    def _prepare(self, role: Role, step: Step) -> tuple[Program, "Trace | None"]:
        """With no trace, the program is the eager function."""
        if not self._is_pure():
            return step.run_eagerly, None
        # A function may change an input in place.
        with restored(leaves(step.inputs)):
            try:
                from rltrain.backends.tracing import trace

                recorded = trace(step.writes, role == "learning", self._guards.has_users_code)
                # Compiling runs the function, which must not advance the run's random generator.
                with torch.random.fork_rng(devices=[], enabled=recorded.is_random):
                    return self._fastest(role, step.name, recorded), recorded
            except UntraceableError as reason:
                self.run_eagerly(
                    f"The network or agent cannot be traced: {reason}. For full speed, keep values in tensors, join them with torch.stack, choose with torch.where, and give torch.distributions validate_args=False."
                )
            except RltrainError:
                raise
            except Exception as error:
                self.run_eagerly(f"Tracing failed: {describe(error).splitlines()[0]}")
        return step.run_eagerly, None

    def _fastest(self, role: Role, name: str, recorded: "Trace") -> Program:
        if self.mode == "compiled" and role in HOT_ROLES:
            try:
                program = self._compile(name, recorded)
                self.compiled_programs += 1
                return program
            except Exception as error:
                self.mode = "traced"
                self._notice(f"Running traced, which is slower. Compiling {name} failed: {describe(error)}")
        return self._interpret(recorded)

    def _compile(self, name: str, recorded: "Trace") -> Program:
        from rltrain.backends.native.program import compile_trace

        return compile_trace(name, recorded, self._kernels)

    def _interpret(self, recorded: "Trace") -> Program:
        from rltrain.backends.interpreter import interpret

        return interpret(recorded)

    def _notice(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            log.warning("%s", message.splitlines()[0])


def _bytes_of(tensor: Tensor) -> memoryview:
    """All of its storage. Copying a memoryview takes a twentieth of the time of a call to torch."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data
