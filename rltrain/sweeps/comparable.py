"""Holds an Optuna study to one task, so that its trials' scores compare."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from omegaconf import OmegaConf

from rltrain.config.comparing import INCIDENTAL, settings_of
from rltrain.config.schema import Config, EnvConfig
from rltrain.run.task import VARIABLE, TaskWatch
from rltrain.storage.manifest import Job
from rltrain.storage.migrations.sweeps import migrate_fixed_overrides
from rltrain.storage.task import SAMPLE_KEYS, Task, evaluation_settings, listing
from rltrain.sweeps.supervisor import Supervisor
from rltrain.utils.errors import RltrainError
from rltrain.utils.users_code import short_hash

log = logging.getLogger(__name__)

_INCIDENTAL = (*INCIDENTAL, "logger=", "sampler=inline", "sampler=threads", "sampler=processes")
_ALWAYS_OF_THE_TASK = ("env", "env.kwargs", "env.eval_kwargs", "trainer.total_steps", "trainer.eval_opponent")


class StudyGuard:
    """Keeps what all trials must share in the study's attributes, since a study may outlive the trials' folders."""

    def __init__(self, study: Any, supervisor: Supervisor, searched: Collection[str], is_in_folder: bool) -> None:
        self._study, self._supervisor, self._is_in_folder = study, supervisor, is_in_folder
        self._searched = [key.lstrip("+") for key in searched]

    def check(self, overrides: Sequence[str], samples: Sequence[Job]) -> None:
        """Refuses a change to the fixed `overrides`, a config file, the env or its data. `samples` are a trial's jobs."""
        manifest, fixed = self._supervisor.manifest, [word for word in overrides if not word.startswith(_INCIDENTAL)]
        saved = migrate_fixed_overrides(self._study.user_attrs.get("fixed", fixed), manifest.search or [])
        if changes := {word for word in set(saved) ^ set(fixed) if not word.startswith(_INCIDENTAL)}:
            self._refuse(f"This study's trials differ from this command in `{' '.join(sorted(changes))}`")
        trained = [job for job in manifest.jobs.values() if manifest.folder_of(job).summary().get("checkpoint_step")]
        self.add(trained)
        for example in self._study.user_attrs.get("examples", {}).values():
            self._check_config_files(example)
        for job in [*samples, *trained]:
            self._check_task(TaskWatch(Config.from_dict(job.config)).task)
        self._supervisor.warn_of_edits(trained)
        self._study.set_user_attr("fixed", fixed)

    def add(self, jobs: Sequence[Job]) -> None:
        """Call with jobs that have trained. A job's process may have loaded an env that was edited meanwhile."""
        for job in jobs:
            attributes, task = self._study.user_attrs, self._supervisor.manifest.folder_of(job).task()
            known = self._check_task(task)
            written = sorted({*known.written, *task.written})
            joint = Task({}, task.contents | known.contents, task.sources | known.sources, written=written).to_json()
            if joint != attributes.get("task"):
                self._study.set_user_attr("task", joint)
            if job.config_files and (key := short_hash(job.config_files)) not in attributes.get("examples", {}):
                example = {"overrides": job.overrides, "files": job.config_files, "settings": _digests(job)}
                self._study.set_user_attr("examples", attributes.get("examples", {}) | {key: example})

    def warn_of_searched_tasks(self, sample: Job) -> None:
        """It only warns, since only the user knows whether an env's argument changes its rewards, or only its observations."""
        for key in self._searched:
            if changes_task(Config.from_dict(sample.config), key):
                pinned = key.replace("env.kwargs.", "env.eval_kwargs.")
                cure = f" To score every trial in the same env, add +{pinned}=VALUE." if pinned != key else ""
                log.warning("Searching %s gives each trial another task, so their scores do not compare.%s", key, cure)

    def _check_config_files(self, example: dict[str, Any]) -> None:
        try:
            job = self._supervisor.planner.draft(example["overrides"])
        except RltrainError:
            # The search no longer offers that file.
            return
        before, now = example["settings"], _digests(job)
        keys = [key for key in before | now if before.get(key) != now.get(key)]
        if keys and job.config_files != example["files"]:
            self._refuse(f"{listing(keys)} in your config files since this study began")

    def _check_task(self, task: Task) -> Task:
        """Refuses a task that differs from the study's, and returns the study's."""
        known = Task(**self._study.user_attrs.get("task", {"settings": {}}))
        # A password may have to change, and cannot be told from a setting. So a changed variable only gets a warning.
        if edits := [name for name in known.edits(task, self._searched) if not name.startswith(VARIABLE)]:
            self._refuse(f"{listing(edits)} since this study began")
        return known

    def _refuse(self, cause: str) -> NoReturn:
        study = "" if self._is_in_folder else " and another hydra.sweeper.study_name"
        raise RltrainError(f"{cause}, so scores would not compare. Choose another hydra.sweep.dir{study}.")


def changes_task(config: Config, key: str) -> bool:
    """Whether another value of `key` would change what the run's score means."""
    if key in (*_ALWAYS_OF_THE_TASK, *config.budget.settings):
        return True
    if not key.startswith(("env.", "trainer.")) or key in SAMPLE_KEYS or _leaves_the_score_alone(config.env, key):
        return False
    OmegaConf.update(other := OmegaConf.create(config.to_dict()), key, "another value", merge=False)
    changed: Any = OmegaConf.to_container(other)
    return evaluation_settings(changed) != evaluation_settings(config.to_dict())


def _leaves_the_score_alone(env: EnvConfig, key: str) -> bool:
    """Whether `key` is an argument of a wrapper that changes only observations, or rewards that the score leaves out."""
    import gymnasium as gym

    with contextlib.suppress(ValueError, LookupError, TypeError):
        position, name = key.removeprefix("env.wrappers.").split(".")[:2]
        wrapper = env.wrappers[int(position)].cls
        kinds = (gym.ObservationWrapper, gym.RewardWrapper) if env.get("score") == "inner" else gym.ObservationWrapper
        return name != "_target_" and issubclass(wrapper, kinds)
    return False


def _digests(job: Job) -> dict[str, str]:
    """A digest of each setting. The budget counts in full, since with pruning a job starts with only a part of it."""
    config = Config.from_dict(job.config)
    whole = {config.budget.key: config.budget.schedule_length} if config.budget.is_known else {}
    settings = settings_of(config.updated(whole).to_dict())
    ignored = (*INCIDENTAL, "trainer.schedule_steps")
    return {key: short_hash(value) for key, value in settings.items() if not key.startswith(ignored)}
