"""The interface through which the sampler drives every kind of env, in this process or in workers."""

import enum
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import Tree

HUNG = "it hung for longer than sampler.env_timeout_seconds."
ONE_INSTANCE = "To train on a single instance, add sampler.num_envs=1 trainer.eval_envs=0."
_PACKAGE = str(Path(__file__).parents[1])


class EngineStatus(enum.IntEnum):
    """rltrain's own codes in `engine_status`. Those below 128 are left to a `BatchEngine`."""

    OK = 0
    RAISED = 128
    DIED = 129
    HUNG = 130
    BAD_OUTPUT = 131
    LOST = 132
    """The env shared a batch or a worker with one that failed."""
    STARTED = 254
    """A vector env spent this step on its autoreset: the row holds a first observation and no transition."""
    PENDING = 255
    """Not stepped yet. It tells a pool which env a silent worker is stuck in."""


class Fault(NamedTuple):
    row: int
    status: EngineStatus
    detail: str


class BadOutputError(Exception):
    """An env returned something that its spaces do not allow."""


@dataclass(frozen=True)
class Traits:
    """What an engine knows of its envs once they have been reset."""

    mask_source: str | None = None
    """Where they give their action masks, if they do."""
    wraps_rewards: bool = False
    """Whether there are wrappers, beneath which `inner_score` is taken."""
    is_replayable: bool = True
    """Whether any row can be reset to a seed at any time."""
    unsaved_normalizer: str | None = None
    warnings: Sequence[str] = ()
    wrappers: Sequence[str] = ()
    """Those that change observations or actions, from the innermost out."""
    time_limit: int | None = None
    """The step at which a `TimeLimit` wrapper truncates an episode."""
    masked_agents: Sequence[str] = ()
    """In a team, the agents that are known to give action masks."""


class Engine(ABC):
    """Steps N envs in lockstep, and writes each env's output into its row of `out`.

    An engine never resets by itself and never raises for an env's failure. It writes every row's `engine_status` and
    returns the faults, and the sampler decides whether to go on. Whatever else is needed of the envs is a method of
    `LocalEngine`, which `ask` and `ask_all` run in the process that holds them.
    """

    spec: EnvSpec
    num_envs: int
    out: BatchOutMinimalBuffers

    def attach(self, out: BatchOutMinimalBuffers | None = None) -> None:
        """Call before the first reset. With no `out`, the engine gets buffers of its own."""
        self.out = out or BatchOutMinimalBuffers.allocate(
            self.num_envs, self.spec.observation_space, self.spec.action_space
        )
        self.out.spec_hash[:] = self.spec.hash

    @abstractmethod
    def step(self, actions: Tree) -> Sequence[Fault]: ...

    @abstractmethod
    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        """Starts an episode in each of `rows`, and first rebuilds any of these envs that failed."""

    def ask(self, row: int, method: str, *arguments: Any) -> Any:
        """Calls a method whose first argument is a row."""
        return getattr(self, method)(row, *arguments)

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        """Calls a method that returns a dict by row. The rows of a worker that has died are left out."""
        answers: dict[int, Any] = getattr(self, method)(*arguments)
        return answers

    @abstractmethod
    def close(self) -> None: ...


class EngineBuilder(ABC):
    """Builds an engine of any size. Each worker calls it for its own share of the envs."""

    score: Literal["inner", "outer"] = "inner"
    """Whether an episode's score is taken beneath the wrappers, or above them."""

    def place(self, first_index: int, seed: int, is_evaluation: bool) -> None:  # noqa: B027
        """Says which of a run's envs it is about to build."""

    @abstractmethod
    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine: ...


def agreed_spec(specs: Sequence[EnvSpec]) -> EnvSpec:
    for spec in specs:
        if spec.hash != specs[0].hash:
            raise EnvError(f"The envs' spaces must agree (spec_hash), but one {specs[0]}, and another {spec}.")
    return specs[0]


def format_stack(frames: Iterable[traceback.FrameSummary]) -> str:
    """Leaves out rltrain's own frames, so that the env's code stands out."""
    own = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(own))
