"""The sampler's mutable state: the envs, their last output, and their episodes."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from rltrain.envs.engine import Engine, EngineBuilder, EngineStatus, Fault, Traits
from rltrain.envs.gym_engine import BuilderPerEnv, EnvBuilder
from rltrain.envs.workers.pool import EnginePool
from rltrain.sampler.episodes import Episode, EpisodeTracker
from rltrain.sampler.faults import FaultHandler, OutputCheck
from rltrain.sampler.games.match import Match, Opponent
from rltrain.sampler.restore import load_env_states, restore_envs, save_envs
from rltrain.specs.info import InfoTotals
from rltrain.specs.limits import COSTS, Limit
from rltrain.specs.trajectory import TrajectoryBlock, TrajectoryBuffer
from rltrain.system.resources import usable_cores
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import MOST_WORKERS, EnvCount, check
from rltrain.utils.trees import Array, Tree, bytes_of


class SamplerExecutionMode(enum.StrEnum):
    """Inline is the fastest for cheap envs. Threads suit envs that wait, and processes those that compute or crash."""

    INLINE = "inline"
    THREADS = "threads"
    PROCESSES = "processes"


class DirectSamplerCore:
    """Steps an engine, records the steps, and owns resets, episode statistics and faults."""

    def __init__(self, engine: Engine, seed: int, faults: FaultHandler, evaluation: bool, score: str) -> None:
        self.spec, self.num_envs, self.out, self.score = engine.spec, engine.num_envs, engine.out, score
        self.episodes = EpisodeTracker(self.num_envs, seed, evaluation)
        self.block = TrajectoryBlock(self.spec, self.num_envs, has_masks=False)
        self.traits, self.has_masks = Traits(), False
        self.records_info = False
        """Whether the numbers in each step's `info` are recorded with it, as extra columns."""
        self.limits: Sequence[Limit] = ()
        """The value of each is recorded with each step."""
        self.is_started = False
        self.before_reset: Callable[[], object] = lambda: None
        """Called while the envs whose episode has ended are still in its last state."""
        self.match = Match(self.spec, self.num_envs) if self.spec.is_game else None
        self.faults, self.engine, self._evaluation = faults, engine, evaluation
        self._check = OutputCheck(self.out, self.spec)
        self._earlier_info = InfoTotals()
        self.recorded: dict[str, Array] = {}
        """Arrays with a row for each env, whose values are recorded with each step as extra columns."""
        self._all_clear = bytes(self.num_envs)
        # In each step, memoryviews are several times as fast as arrays.
        self._rewards = self.out.rewards.data
        self._flags = [bytes_of(flags) for flags in (self.out.engine_status, self.out.terminated, self.out.truncated)]
        self._cut_next: list[int] = []

    @classmethod
    def build(
        cls,
        env_builder: EnvBuilder | Sequence[EnvBuilder] | EngineBuilder,
        execution_mode: SamplerExecutionMode | str = SamplerExecutionMode.INLINE,
        num_envs: int | None = None,
        *,
        seed: int = 0,
        num_workers: int | None = None,
        env_timeout_seconds: float | None = None,
        max_restarts: int = 0,
        max_fault_rate: float = 0.05,
        evaluation: bool = False,
    ) -> Self:
        """Takes one builder and `num_envs`, or a builder for each env.

        An `evaluation` core draws from seeds that training never uses, and records no steps.
        """
        mode = check("execution_mode", execution_mode, SamplerExecutionMode)
        count = check("num_envs", num_envs, EnvCount | None) or 1
        if not isinstance(env_builder, EngineBuilder):
            builders = [env_builder] * count if callable(env_builder) else list(env_builder)
            if not builders or num_envs not in (None, len(builders)):
                raise SettingError("num_envs", f"is {count}, but there are {len(builders)} builders.")
            env_builder, count = BuilderPerEnv(builders), len(builders)
        if mode is SamplerExecutionMode.INLINE:
            engine = env_builder.build_engine(range(count), env_timeout_seconds)
            engine.attach()
        else:
            uses_threads = mode is SamplerExecutionMode.THREADS
            workers = min(count, num_workers or (MOST_WORKERS if uses_threads else usable_cores()))
            engine = EnginePool(env_builder, count, workers, uses_threads, env_timeout_seconds)
        return cls(engine, seed, FaultHandler(max_restarts, max_fault_rate), evaluation, env_builder.score)

    @property
    def env_steps(self) -> int:
        """Steps so far, summed over envs."""
        return self.episodes.steps * self.num_envs

    def buffers_mut(self) -> list[TrajectoryBuffer]:
        return [TrajectoryBuffer(self.block, env) for env in range(self.num_envs)]

    def play_against(self, opponent: Opponent | None, timeout_reward: float) -> None:
        """Call before a game's first step. With no opponent, the policy plays both seats."""
        self.match = Match(self.spec, self.num_envs, opponent, timeout_reward)
        self.match.seed(self.episodes)

    def heuristic_actions(self) -> Array | None:
        actions, by_worker = np.zeros(self.num_envs, np.int64), self.engine.ask_all("heuristic_actions")
        for row, moves in by_worker.items():
            actions[row : row + len(moves)] = np.asarray(moves, np.int64) - getattr(self.spec.action_space, "start", 0)
        return actions if by_worker else None

    def goal_outcomes(self, *arguments: Any) -> Any:
        """Calls the first env's `GoalFunctions`."""
        return self.engine.ask(0, "goal_outcomes", *arguments)

    def reset_all_envs(self) -> None:
        """Starts a new episode in every env, and forgets the steps and scores of the unfinished ones."""
        self._reset(list(range(self.num_envs)))
        if not self.is_started:
            traits = self.engine.ask_all("traits").values()
            self.is_started, self.traits = True, max(traits, key=lambda own: own.mask_source is not None)
            self.has_masks = self.traits.mask_source is not None
            self.block = TrajectoryBlock(self.spec, self.num_envs, self.has_masks)
            self._check.has_masks = self.has_masks
            self._reset(self.faults.accept(self.engine, self.episodes, self._check.faults(was_reset=True)))
        self.block.clear()

    def rewind(self) -> None:
        """Goes back to each env's first episode."""
        self.faults.episodes_before += int(self.episodes.completed.sum())
        self.episodes = EpisodeTracker(self.num_envs, self.episodes.seed, self._evaluation)
        if self.match:
            self.match.seed(self.episodes)
        self.reset_all_envs()

    def step(self, actions: Array, env_actions: Tree | None = None) -> None:
        """Steps every env with an agent's actions, and resets those whose episode is over.

        `env_actions` are the same actions in the env's own form, which it then gets with no rounding or clipping.
        """
        out, episodes, block, match = self.out, self.episodes, self.block, self.match
        if match:
            actions = match.choose(actions, out, episodes)
        if not self._evaluation:
            block.begin_step(out, actions, self.recorded)
            episodes.actions.append(actions.copy())
        episodes.steps += 1
        if env_actions is None:
            env_actions = self.spec.actions.to_env(actions)
        faults = self.engine.step(env_actions)
        episodes.add_rewards(match.own_rewards(out.rewards).tolist() if match else self._rewards)
        if not self._evaluation:
            block.end_step()
            if self.records_info:
                infos = self.engine.ask_all("step_infos")
                block.put_infos([infos.get(row, {}) for row in range(self.num_envs)])
            if self.limits:
                self._record_costs()
            if match:
                match.record(block, out)
        if self._cut_next:
            block.cut(self._cut_next)
            self._cut_next = []
        bad_output, (status, terminated, truncated) = self._check.faults(was_reset=False), self._flags
        if bad_output or not self._all_clear == status == terminated == truncated:
            self._end_episodes(faults, bad_output)

    def cut_episodes(self, longest: int) -> None:
        """Ends the episodes that have run for `longest` steps, and counts their scores so far."""
        episodes = self.episodes
        rows = [row for row, start in enumerate(episodes.started_at) if episodes.steps - start >= longest]
        for row in rows:
            self._finish(row, was_cut=True)
        self._reset(rows)

    def drain_episodes(self) -> list[Episode]:
        finished, self.episodes.finished = self.episodes.finished, []
        return finished

    def drain_info(self) -> InfoTotals:
        totals, self._earlier_info = self._earlier_info, InfoTotals()
        totals.add_totals(*self.engine.ask_all("drain_info").values())
        return totals

    @contextlib.contextmanager
    def lent(self, faults: FaultHandler) -> Iterator["DirectSamplerCore"]:
        """An evaluation core on the same envs. Episodes that have not begun then begin again, and others are cut."""
        engine, episodes, rows = self.engine, self.episodes, list(range(self.num_envs))
        self._earlier_info, states, unbegun = self.drain_info(), self.engine.ask_all("env_states"), episodes.unbegun()
        load_env_states(engine, states, "built")
        try:
            yield DirectSamplerCore(engine, episodes.seed, faults, True, self.score)
        finally:
            engine.ask_all("drain_info")
            load_env_states(engine, states, "now")
            load_env_states(engine, states, "before_episode", unbegun)
            for row in unbegun:
                episodes.numbers[row] -= 1
            self._cut_next = sorted({*self._cut_next, *set(rows).difference(unbegun)})
            self._reset(rows)

    def state_dict(self) -> dict[str, Any]:
        return save_envs(self.engine) | {
            "episodes": self.episodes.state_dict(),
            "block": self.block.state_dict(),
            "faults": [self.faults.restarts, self.faults.engine_faults],
            "match": self.match and self.match.state_dict(),
            "cut_next": self._cut_next,
            "left_broken": self.faults.left_broken,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why collection will not go on exactly as it would have."""
        self.episodes.load_state_dict(state["episodes"])
        self.block.load_state_dict(state["block"])
        self.faults.restarts, self.faults.engine_faults = state["faults"]
        reasons = self.match.load_state_dict(state["match"]) if self.match else []
        own_seats = self.match.own_seats(self.episodes) if self.match else 0
        lost, more_reasons = restore_envs(self.engine, self.episodes, state, own_seats)
        self._cut_next = sorted({*lost, *state["cut_next"]})
        self._reset(lost)
        return reasons + more_reasons

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record_costs(self) -> None:
        row_of_costs = self.block.last_step_of(COSTS, np.zeros(len(self.limits), np.float32))
        for row, costs in self.engine.ask_all("step_costs", self.limits).items():
            for limit, cost in zip(self.limits, costs, strict=True):
                if isinstance(cost, str):
                    raise SettingError(limit.setting, cost)
            row_of_costs[row] = costs

    def _end_episodes(self, faults: Sequence[Fault], bad_output: Sequence[Fault]) -> None:
        """Drops the steps that are no transitions, and resets the envs that have failed or ended an episode."""
        out, status, failed = self.out, self.out.engine_status, []
        if bad_output or status.tobytes() != self._all_clear:
            for row in np.flatnonzero(status == EngineStatus.STARTED).tolist():
                self.episodes.started_at[row], self.episodes.scores[row] = self.episodes.steps, 0.0
            failed = self.faults.accept(self.engine, self.episodes, bad_output, faults)
            if not self._evaluation:
                self.block.cut(status != 0)
                self.block.drop(status != 0)
        ended = np.flatnonzero((out.terminated | out.truncated) & (status == 0)).tolist()
        for row in ended:
            self._finish(row)
        if ended:
            self.before_reset()
        self._reset(sorted(ended + failed))
        for row in failed if self._evaluation else ():
            # The lost episode's `info` must not be added to the next one's.
            self.engine.ask(row, "drain_episode_info", False)
            self.episodes.lost[row] += 1

    def _finish(self, row: int, was_cut: bool = False) -> None:
        other_score = None
        if self.traits.wraps_rewards:
            inner, outer = self.engine.ask(row, "inner_score"), float(self.episodes.scores[row])
            self.episodes.scores[row], other_score = (inner, outer) if self.score == "inner" else (outer, inner)
        timed_out = self.match is not None and (was_cut or not self.out.terminated[row])
        if self.match and timed_out:
            # A time-out counts against the policy whoever was moving, so the best checkpoint is never one that stalls.
            paid = 0 if was_cut else self.match.own_rewards(self.out.rewards)[row]
            self.episodes.scores[row] += float(self.match.timeout_reward - paid)
        info = self.engine.ask(row, "drain_episode_info", was_cut) if self._evaluation else None
        seed = self.episodes.seeds([row])[0] if self._evaluation and self.traits.is_replayable else None
        self.episodes.finish(row, was_cut, timed_out, other_score, info, seed)

    def _reset(self, rows: list[int]) -> None:
        while rows:
            out = self.out
            # A failed step may have left a NaN here, which would fail the new episode's check.
            out.rewards[rows] = 0
            if self.match:
                self.match.forget(rows)
            faults = self.engine.reset(rows, self.episodes.begin(rows))
            bad_output = self._check.faults(was_reset=True)
            if not (faults or bad_output or out.engine_status[rows].any()):
                return
            failed = self.faults.accept(self.engine, self.episodes, bad_output, faults)
            # A worker that died in one env's reset took its other envs' episodes with it.
            self._cut_next += [] if self._evaluation else failed
            rows = failed
