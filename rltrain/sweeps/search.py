"""`hydra/sweeper=optuna`. Hydra's own plugin pins Optuna 2, and can neither go on with a stopped trial nor average seeds."""

import logging
import math
import re
import shlex
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from hydra.utils import instantiate
from omegaconf import DictConfig

from rltrain.base.errors import RltrainError, SettingError, describe
from rltrain.base.imports import require_extra
from rltrain.base.seeding import derive_seed
from rltrain.base.settings import Range, Repeats, check
from rltrain.config.arguments import config_flags
from rltrain.config.flat import INCIDENTAL
from rltrain.storage.folder import shown_path
from rltrain.storage.manifest import Job
from rltrain.sweeps.supervisor import Supervisor
from rltrain.system.resources import usable_cores

log = logging.getLogger(__name__)

_INCIDENTAL = (*INCIDENTAL, "logger=", "sampler=inline", "sampler=threads", "sampler=processes")


class OptunaSearch(Sweeper):
    def __init__(
        self,
        n_trials: int,
        n_jobs: int | None,
        direction: str,
        storage: str | None,
        study_name: str,
        sampler: DictConfig,
        params: Mapping[str, str] | None,
    ) -> None:
        require_extra("optuna", "hydra/sweeper", "optuna")
        self._trials = check("hydra.sweeper.n_trials", n_trials, Annotated[int, Range(1, 1e6)])
        self._at_once = check("hydra.sweeper.n_jobs", n_jobs, Repeats | None)
        self._direction = check("hydra.sweeper.direction", direction, Literal["maximize", "minimize"])
        self._storage, self._name, self._sampler = storage, study_name, sampler
        self._params = [f"{key}={text}" for key, text in (params or {}).items()]

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._config, self._loader = config, hydra_context.config_loader
        supervisor: Any = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)
        self._supervisor: Supervisor = supervisor

    def sweep(self, arguments: list[str]) -> None:
        from rltrain.sweeps.search_space import read_space

        supervisor = self._supervisor
        self._space = space = read_space([*self._params, *arguments], self._config, self._loader)
        self._check_ends()
        self._study = study = self._open_study()
        supervisor.manifest.search = [_anchored(word) for word in sys.argv[1:]]
        for key in space.distributions.keys() & {"env", "env.id", "trainer.total_steps", "trainer.eval_opponent"}:
            log.warning("Searching %s ranks scores that do not compare.", key)
        log.info("Searching %s, in %d trials.", ", ".join(space.distributions), self._trials)
        log.info("Folder: %s", shown_path(supervisor.manifest.folder))
        jobs = 1 if supervisor.kind == "BasicLauncher" else usable_cores()
        at_once = self._at_once or math.ceil(jobs / (len(space.seeds) or 1))
        # Trials that a stop cut short go on from their checkpoints.
        stopped = [trial for trial in study.trials if not trial.state.is_finished() and self._is_whole(trial.params)]
        trials = {trial.number: trial.params for trial in stopped}
        while trials or self._trials_left() > 0:
            self._run(trials or dict(self._ask() for _ in range(min(at_once, self._trials_left()))))
            trials = {}
        supervisor.conclude(offers_resume=False)
        supervisor.jobs.clear()
        self._show_best()

    def _check_ends(self) -> None:
        """Refuses a search that fails at both ends of its space, as one with a wrong key or fixed value does."""
        low, high = self._space.ends()
        try:
            self._draft(low)
        except RltrainError:
            self._draft(high)

    def _open_study(self) -> Any:
        import optuna
        from optuna.storages import JournalStorage, journal

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        file = self._supervisor.manifest.folder / "optuna.log"
        try:
            storage = self._storage or JournalStorage(journal.JournalFileBackend(str(file)))
            study = optuna.create_study(
                storage=storage, study_name=self._name, direction=self._direction, load_if_exists=True
            )
        except Exception as error:
            raise SettingError("hydra.sweeper.storage", f"cannot be opened: {describe(error)}") from error
        if study.direction.name.lower() != self._direction:
            raise SettingError("hydra.sweeper.direction", f"this study is to {study.direction.name.lower()}.")
        fixed = sorted(word for word in (*self._space.fixed, *self._space.seeds) if not word.startswith(_INCIDENTAL))
        saved = {word for word in study.user_attrs.get("fixed", fixed) if not word.startswith(_INCIDENTAL)}
        if changes := saved ^ set(fixed):
            raise RltrainError(
                f"This study's trials differ from this command in `{' '.join(sorted(changes))}`, so scores would not "
                "compare. Choose another hydra.sweep.dir, or another hydra.sweeper.study_name."
            )
        study.set_user_attr("fixed", fixed)
        return study

    def _trials_left(self) -> int:
        return int(self._trials - sum(trial.state.is_finished() for trial in self._study.get_trials(deepcopy=False)))

    def _is_whole(self, params: dict[str, Any]) -> bool:
        return params.keys() == self._space.distributions.keys()

    def _ask(self) -> tuple[int, dict[str, Any]]:
        # Seeded for each trial, so that a search that was stopped asks what an unbroken one would.
        seed = derive_seed(self._sampler.seed, len(self._study.get_trials(deepcopy=False)))
        self._study.sampler = instantiate(self._sampler, seed=seed)
        try:
            trial = self._study.ask(self._space.distributions)
        except ValueError as error:
            raise RltrainError(f"The search space no longer fits this study: {error}") from None
        return trial.number, trial.params

    def _draft(self, params: dict[str, Any]) -> list[Job]:
        seeds = [[seed] for seed in self._space.seeds] or [[]]
        return [self._supervisor.planner.draft([*self._space.fixed, *as_overrides(params), *seed]) for seed in seeds]

    def _run(self, trials: dict[int, dict[str, Any]]) -> None:
        from optuna.trial import TrialState

        jobs: dict[int, list[Job]] = {}
        for number, params in trials.items():
            try:
                jobs[number] = self._supervisor.planner.place(self._draft(params), stem=f"{number:03d}")
            except RltrainError as error:
                log.error("Trial %d was refused: %s", number, error)
        scores = iter(self._supervisor.run([job for listed in jobs.values() for job in listed]))
        for number, params in trials.items():
            score = statistics.fmean([next(scores) for _ in jobs.get(number, ())] or [math.nan])
            outcome: dict[str, Any] = {"state": TrialState.FAIL} if math.isnan(score) else {"values": score}
            self._study.tell(number, **outcome)
            searched = " ".join(as_overrides(params))
            log.info("Trial %d %s: %s", number, "failed" if math.isnan(score) else f"scores {score:.5g}", searched)

    def _show_best(self) -> None:
        try:
            best = self._study.best_trial
        except ValueError:
            raise RltrainError("Every trial failed.") from None
        overrides = [*self._space.fixed, *as_overrides(best.params)]
        command = shlex.join(["rltrain", *config_flags(sys.argv[1:]), *overrides])
        log.info(
            "The best is trial %d, at %.5g. Having been picked, it will score lower on new seeds.",
            best.number,
            best.value,
        )
        log.info("%s", command)


def _anchored(word: str) -> str:
    """`rltrain resume` may run in another folder, where a relative path would open an empty study."""
    if match := re.fullmatch(r"""(hydra\.sweeper\.storage)=['"]?sqlite:///(?!/)(.+?)['"]?""", word):
        return f"{match[1]}={QuotedString(f'sqlite:///{Path(match[2]).absolute()}', Quote.single).with_quotes()}"
    return word


def as_overrides(params: dict[str, Any]) -> list[str]:
    """Four digits keep the best trial's command line readable, and it is these that the trial runs with."""
    return [f"{key}={float(f'{value:.4g}') if isinstance(value, float) else value}" for key, value in params.items()]
