"""The envs that an evaluation plays. They remember nothing of earlier evaluations, and leave training undisturbed."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import torch

from rltrain.inspection.digests import SHARED
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.faults import FaultHandler
from rltrain.sampler.restore import load_env_states
from rltrain.utils.seeding import derive_seed, globals_state, restore_globals, seed_globals

log = logging.getLogger(__name__)


def seed_evaluation(seed: int) -> None:
    seed_globals(derive_seed(seed, "evaluation"))
    torch.default_generator.manual_seed(derive_seed(seed, "evaluation"))


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards restores them and torch's thread count, which an env may change."""
    training_state, torch_state, threads = globals_state(), torch.get_rng_state(), torch.get_num_threads()
    seed_evaluation(seed)
    try:
        yield
    finally:
        restore_globals(training_state)
        torch.set_rng_state(torch_state)
        torch.set_num_threads(threads)


class FreshEnvs:
    """Built anew for each evaluation, since an env or a wrapper may keep state across episodes."""

    def __init__(self, build: Callable[[int], DirectSamplerCore], num_envs: int, seed: int) -> None:
        """`build` gives a core of that many envs, already reset."""
        self._build, self.num_envs, self._seed = build, num_envs, seed
        self._is_used = self._is_checked = False
        with own_randomness(seed):
            self._core = build(num_envs)

    @contextlib.contextmanager
    def use(self, num_envs: int | None = None) -> Iterator[DirectSamplerCore]:
        if self._is_used:
            faults = self._core.faults
            with own_randomness(self._seed):
                self._core.close()
                self._core = self._build(num_envs or self.num_envs)
            self._core.faults = faults
        self._is_used, before = True, {} if self._is_checked else _fingerprint(self._core)
        yield self._core
        if not self._is_checked:
            self._is_checked = True
            _warn_of_kept_state([name for name in _changed(before, self._core) if name.endswith(SHARED)])

    def close(self) -> None:
        self._core.close()


class BorrowedEnvs:
    """The training envs, for a simulator of which there can be no more instances."""

    def __init__(
        self, core: DirectSamplerCore, prepare: Callable[[DirectSamplerCore], None], longest_wait: int, last_step: float
    ) -> None:
        """`last_step` is the env step at which training ends, which is 0 in an offline run."""
        self._core, self._prepare, self._longest_wait, self._last_step = core, prepare, longest_wait, last_step
        self.num_envs, self.are_shared, self._is_checked = core.num_envs, last_step > 0, False
        self._faults = FaultHandler(core.faults.max_restarts, core.faults.max_fault_rate)

    def are_free(self, due_step: float) -> bool:
        """Whether an evaluation that is due can start: once the first env is between episodes, or after a long wait."""
        episodes, waited = self._core.episodes, self._core.env_steps - due_step
        # The last evaluation waits for the last updates, and for no episode.
        if waited < 0 or self._core.env_steps >= self._last_step:
            return False
        return episodes.started_at[0] == episodes.steps or waited >= self._longest_wait * self.num_envs

    @contextlib.contextmanager
    def use(self) -> Iterator[DirectSamplerCore]:
        with self._core.lent(self._faults) as core:
            with own_randomness(core.episodes.seed):
                core.reset_all_envs()
                self._prepare(core)
            before = {} if self._is_checked else _fingerprint(core)
            yield core
            if not self._is_checked and core.episodes.completed.any():
                # A second start of the same evaluation must find the envs as the first did.
                self._is_checked = True
                with own_randomness(core.episodes.seed):
                    load_env_states(core.engine, core.engine.ask_all("env_states"), "built")
                    core.rewind()
                # An attribute that a step has only added counts as a by-product of that step.
                names = [name for name in _changed(before, core) if name in before]
                is_random = any(core.engine.ask_all("unsaved_randomness").values())
                _warn_of_kept_state(names + ["A worker's global random generator"] * is_random)


def _fingerprint(core: DirectSamplerCore) -> dict[str, str]:
    return next(iter(core.engine.ask_all("reachable_states").values()), {})


def _changed(before: dict[str, str], core: DirectSamplerCore) -> list[str]:
    """A class's default that an instance has come to shadow drops out of the fingerprint, but has not changed."""
    return [name for name, digest in _fingerprint(core).items() if before.get(name) != digest]


def _warn_of_kept_state(names: list[str]) -> None:
    if names:
        log.warning(
            "%s lasts from one evaluation to the next, so the same weights may score differently. Keep such state in "
            "the env, and give it state_dict() and load_state_dict(state).", names[0],
        )  # fmt: skip
