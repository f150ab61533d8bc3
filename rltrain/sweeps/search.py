"""`hydra/sweeper=optuna`. Hydra's own plugin pins Optuna 2, and can neither go on with a stopped trial nor average seeds."""

import itertools
import logging
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from hydra.utils import instantiate
from omegaconf import DictConfig

from rltrain.config.arguments import config_flags, quoted
from rltrain.config.schema import Config
from rltrain.report.limits import excess
from rltrain.storage.folder import shown_path
from rltrain.storage.manifest import Job
from rltrain.sweeps.comparable import StudyGuard
from rltrain.sweeps.supervisor import Supervisor
from rltrain.system import shell
from rltrain.system.resources import usable_cores
from rltrain.utils.errors import RltrainError, SettingError, describe
from rltrain.utils.imports import require_extra
from rltrain.utils.overrides import typed_values
from rltrain.utils.seeding import derive_seed
from rltrain.utils.settings import Range, Repeats, check

log = logging.getLogger(__name__)

_PERCENTS_OF_THE_BUDGET, _TRIALS_BEFORE_PRUNING = (25, 50, 100), 3


@dataclass
class OptunaSearch(Sweeper):
    n_trials: Annotated[int, Range(1, 1e6)]
    n_jobs: Repeats | None
    direction: Literal["maximize", "minimize"]
    storage: str | None
    study_name: Any
    sampler: DictConfig
    params: Mapping[str, str] | None
    prune: bool = False
    ranges: Mapping[str, Sequence[float]] | None = None

    def __post_init__(self) -> None:
        require_extra("optuna", "hydra/sweeper", "optuna")
        for field in fields(self):
            setattr(self, field.name, check(f"hydra.sweeper.{field.name}", getattr(self, field.name), field.type))
        self._ranges: dict[str, list[float]] = {}
        for env, ends in (self.ranges or {}).items():
            self._ranges[env] = check(f"hydra.sweeper.ranges.{env}", list(ends), Sequence[float])
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise SettingError(f"hydra.sweeper.ranges.{env}", "must be [low,high], with low below high.")

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._config, self._loader = config, hydra_context.config_loader
        self._supervisor: Any = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        from rltrain.sweeps.search_space import read_space

        supervisor: Supervisor = self._supervisor
        arguments = [*(f"{key}={text}" for key, text in (self.params or {}).items()), *arguments]
        self._space = space = read_space(arguments, self._config, self._loader)
        samples = self._sample_jobs()
        self._study = study = self._open_study()
        if searched := {key for trial in study.trials for key in trial.params} & {"env", "env.id"}:
            self._space = space = read_space(arguments, self._config, self._loader, searched)
        self._guard = guard = StudyGuard(study, supervisor, space.distributions, is_in_folder=not self.storage)
        ranges = [f"hydra.sweeper.ranges.{env}={ends}" for env, ends in self._ranges.items()]
        guard.check([*space.fixed, *itertools.chain(*space.averaged.values()), *ranges], samples)
        if space.averaged.keys() - {"seed"} and not self._ranges:
            log.warning("A trial's score is its plain mean over envs. hydra.sweeper.ranges puts them on one scale.")
        supervisor.manifest.search = [_anchored(word) for word in supervisor.arguments]
        guard.warn_of_searched_tasks(samples[0])
        log.info("Searching %s, in %d trials.", ", ".join(space.distributions), self.n_trials)
        log.info("Folder: %s", shown_path(supervisor.manifest.folder))
        jobs = 1 if supervisor.is_serial else usable_cores()
        at_once = self.n_jobs or math.ceil(jobs / len(space.repeats()))
        # Trials that a stop cut short go on from their checkpoints.
        stopped = [trial for trial in study.trials if not trial.state.is_finished()]
        trials = {trial.number: trial.params for trial in stopped if trial.params.keys() == space.distributions.keys()}
        while trials or self._trials_left() > 0:
            self._run(trials or dict(self._ask() for _ in range(min(at_once, self._trials_left()))))
            trials = {}
        supervisor.conclude(offers_resume=False)
        # The first warning has scrolled out of sight by now.
        guard.warn_of_searched_tasks(samples[0])
        self._show_best()

    def _sample_jobs(self) -> list[Job]:
        """The jobs of a trial at one end of the space. If both ends are refused, a key or a fixed value is wrong."""
        low, high = self._space.ends()
        try:
            return self._draft(low)
        except RltrainError:
            return self._draft(high)

    def _open_study(self) -> Any:
        import optuna
        from optuna.storages import JournalStorage, journal

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        file = self._supervisor.manifest.folder / "optuna.log"
        try:
            # The default lock is a symbolic link, which takes a privilege on Windows.
            lock = journal.JournalFileOpenLock(str(file))
            storage = self.storage or JournalStorage(journal.JournalFileBackend(str(file), lock))
            study = optuna.create_study(
                storage=storage,
                pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING),
                study_name=self.study_name,
                direction=self.direction,
                load_if_exists=True,
            )
        except Exception as error:
            raise SettingError("hydra.sweeper.storage", f"cannot be opened: {describe(error)}") from error
        if study.direction.name.lower() != self.direction:
            raise SettingError("hydra.sweeper.direction", f"this study is to {study.direction.name.lower()}.")
        return study

    def _trials_left(self) -> int:
        return int(self.n_trials - sum(trial.state.is_finished() for trial in self._study.get_trials(deepcopy=False)))

    def _ask(self) -> tuple[int, dict[str, Any]]:
        # Seeded for each trial, so that a search that was stopped asks what an unbroken one would.
        seed = derive_seed(self.sampler.seed, len(self._study.get_trials(deepcopy=False)))
        self._study.sampler = instantiate(self.sampler, seed=seed)
        try:
            trial = self._study.ask(self._space.distributions)
        except ValueError as error:
            raise RltrainError(f"The search space no longer fits this study: {error}") from None
        return trial.number, trial.params

    def _draft(self, params: dict[str, Any]) -> list[Job]:
        words = [*self._space.fixed, *self._space.overrides(params)]
        jobs = [self._supervisor.planner.draft([*words, *repeat]) for repeat in self._space.repeats()]
        for job in jobs:
            if not (config := Config.from_dict(job.config)).has_env:
                raise SettingError("hydra/sweeper", "with no env there are no scores to rank. Name an env.")
            if self.prune and not config.budget.is_known:
                needs = "compares trials at shares of their steps, so it needs a number as trainer.total_steps"
                raise SettingError("hydra.sweeper.prune", f"{needs}, and no trainer.max_time.")
            if self._ranges and not self._range_of(job):
                raise SettingError("hydra.sweeper.ranges", f"has no entry for {config.env.id}.")
        return jobs

    def _range_of(self, job: Job) -> list[float] | None:
        names = (typed_values(job.overrides).get("env"), Config.from_dict(job.config).env.id)
        return next((self._ranges[name] for name in names if name in self._ranges), None)

    def _run(self, trials: dict[int, dict[str, Any]]) -> None:
        """With pruning, jobs train for a part of their budget, and those that are kept are then extended."""
        from optuna.trial import Trial, TrialState

        for percent in _PERCENTS_OF_THE_BUDGET if self.prune else (100,):
            frozen = {trial.number: trial for trial in self._study.get_trials(deepcopy=False)}
            # A search that was stopped may have reported some trials at this point already.
            due = {number: trials[number] for number in trials if percent not in frozen[number].intermediate_values}
            for number, (score, shortfall) in self._scores(due, percent).items():
                trial = Trial(self._study, frozen[number]._trial_id)
                if math.isnan(score):
                    self._study.tell(number, state=TrialState.FAIL)
                    outcome = "failed"
                elif percent == 100:
                    if shortfall is not None:
                        trial.set_constraint("limits", shortfall)
                    self._study.tell(number, score)
                    outcome = f"scores {score:.5g}" + ", with limits not met" * bool(shortfall)
                elif shortfall:
                    # A return that was won by breaking limits must not get other trials pruned.
                    continue
                else:
                    trial.report(score, percent)
                    if not trial.should_prune():
                        continue
                    self._study.tell(number, state=TrialState.PRUNED)
                    outcome = f"is pruned, with {score:.5g} after {percent}% of its steps"
                log.info("Trial %d %s: %s", number, outcome, " ".join(self._space.overrides(trials.pop(number))))

    def _scores(self, trials: dict[int, dict[str, Any]], percent: int) -> dict[int, tuple[float, float | None]]:
        """Each trial's mean score over its jobs, or NaN; and if they have limits, how far those are from being met."""

        def scaled(job: Job) -> float:
            low, high = self._range_of(job) or (0, 1)
            return float(scores.get(job.name, math.nan) - low) / (high - low)

        jobs: dict[int, list[Job]] = {}
        for number, params in trials.items():
            try:
                drafts = [_shortened(job, percent) if self.prune else job for job in self._draft(params)]
                self._supervisor.planner.place(drafts, stem=f"{number:03d}")
                jobs[number] = drafts
            except RltrainError as error:
                log.error("Trial %d was refused: %s", number, error)
        scores = self._supervisor.run(everything := list(itertools.chain(*jobs.values())))
        self._guard.add([job for job in everything if job.name in scores])
        results: dict[int, tuple[float, float | None]] = dict.fromkeys(trials, (math.nan, None))
        for number, own in jobs.items():
            verdicts = [self._supervisor.manifest.folder_of(job).summary().get("limits") for job in own]
            results[number] = statistics.fmean(map(scaled, own)), sum(map(excess, verdicts)) if any(verdicts) else None
        return results

    def _show_best(self) -> None:
        try:
            best = self._study.best_trial
        except ValueError:
            if not (scored := [trial for trial in self._study.trials if trial.constraints and trial.values]):
                raise RltrainError("Every trial failed.") from None
            best = min(scored, key=lambda trial: trial.constraints["limits"])
            log.warning("No trial met its limits, so the one that came nearest counts as the best.")
        words = self._supervisor.manifest.with_defaults([*self._space.fixed, *self._space.overrides(best.params)])
        overrides = [*config_flags(self._supervisor.arguments), *words]
        verdict = f"The best is trial {best.number}, at {best.value:.5g}."
        log.info("%s Expect less on new seeds, since picking the best favours luck.", verdict)
        log.info("%s", shell.join(["rltrain", *overrides]))


def _shortened(job: Job, percent: int) -> Job:
    """Its schedules keep their whole length, so that the extended job is the job that was asked for."""
    config = Config.from_dict(job.config)
    budget, starts = config.budget, config.trainer.learning_starts
    warm_up = starts if isinstance(starts, int) and not budget.is_offline else 0
    # It stops on a whole round, since a round that is cut short would stay short.
    round_length = 1 if budget.is_offline else config.sampler.num_envs * config.sampler.steps_per_collect
    rounds = math.ceil((warm_up + (budget.length - warm_up) * percent / 100) / round_length)
    changes = {budget.key: min(rounds * round_length, budget.length), "trainer.schedule_steps": budget.schedule_length}
    return replace(job, config=config.updated(changes).to_dict())


def _anchored(word: str) -> str:
    """`rltrain resume` may run in another folder, where a relative path would open an empty study."""
    if match := re.fullmatch(r"""(hydra\.sweeper\.storage)=['"]?sqlite:///(?!/)(.+?)['"]?""", word):
        return f"{match[1]}={quoted(f'sqlite:///{Path(match[2]).absolute()}')}"
    return word
