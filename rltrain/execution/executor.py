"""Binds a pure function to its tensors, in the fastest way that works for it."""

import logging
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from rltrain.errors import RltrainError, describe
from rltrain.execution.compiler import compile_trace
from rltrain.execution.interpreter import interpret
from rltrain.execution.tracing import UntraceableError, trace
from rltrain.trees import Tree, descend, leaves, tree_map, walk

log = logging.getLogger(__name__)

Way: TypeAlias = Literal["eager", "traced", "compiled"]
Program: TypeAlias = Callable[[], object]


class Executor:
    def __init__(self, way: Way, device: torch.device) -> None:
        self.way: Way = way if device.type == "cpu" else "eager"
        self.device = device
        self.compiled_programs = 0
        self._notices: set[str] = set()

    def call(self, function: Callable[..., Tree], inputs: Tree) -> Tree:
        """Runs `function(**inputs)` once, eagerly."""
        if self.device.type != "cpu":
            inputs = tree_map(lambda tensor: tensor.to(self.device), inputs)
        return function(**inputs)

    def bind(
        self, name: str, function: Callable[..., Tree], inputs: Tree, outputs: Tree, may_compile: bool = True
    ) -> Program:
        """A program that writes `function(**inputs)` into `outputs`. The two may share tensors."""

        def writes() -> list[tuple[Tensor, Tensor]]:
            return _pair(name, outputs, self.call(function, inputs))

        def eager() -> None:
            for destination, value in writes():
                destination.copy_(value)

        if self.way == "eager":
            return eager
        # How a program was prepared must leave no mark on the run's random numbers.
        with torch.random.fork_rng(devices=[]):
            try:
                recorded = trace(writes)
                if self.way == "compiled" and may_compile:
                    try:
                        program = compile_trace(name, recorded)
                        self.compiled_programs += 1
                        return program
                    except Exception as error:
                        self._notice(f"Running {name} traced, since compiling failed: {describe(error)}")
                return interpret(recorded)
            except UntraceableError as reason:
                self._notice(f"Running eagerly, which is slower. The network or agent cannot be traced: {reason}.")
            except RltrainError:
                raise
            except Exception as error:
                self._notice(f"Running eagerly, which is slower. Tracing failed: {describe(error)}")
        return eager

    def _notice(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            log.warning("%s", message.splitlines()[0])


def _pair(name: str, outputs: Tree, results: Tree) -> list[tuple[Tensor, Tensor]]:
    overwritten = {tensor.untyped_storage().data_ptr() for tensor in leaves(outputs)}
    pairs = []
    for path, destination in walk(outputs):
        value = descend(results, path)
        if value is destination:
            continue
        if value.shape != destination.shape:
            place = ".".join(map(str, path))
            raise RltrainError(f"{name} gave {place} the shape {list(value.shape)}, not {list(destination.shape)}.")
        # An earlier write must not change what a later one reads.
        is_exposed = value.untyped_storage().data_ptr() in overwritten
        pairs.append((destination, value.detach().clone() if is_exposed else value.detach()))
    return pairs
