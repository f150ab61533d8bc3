"""The sweeper behind `rltrain resume SWEEP`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from rltrain.config.resumed import overridden
from rltrain.config.saved import check_same_run, goal_of
from rltrain.storage.manifest import Manifest
from rltrain.storage.task import evaluation_settings
from rltrain.utils.budget import budget_of, clock_of, with_budget
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values

log = logging.getLogger(__name__)


class SavedJobs(Sweeper):
    """Goes on with every job in `sweep.json`. `overrides` apply to each, or to the saved launcher."""

    def __init__(self, overrides: Sequence[str], keeps_launcher: bool) -> None:
        self._for_launcher = [override for override in overrides if override.startswith("hydra.launcher.")]
        self._for_jobs = [override for override in overrides if override not in self._for_launcher]
        self._keeps_launcher = keeps_launcher

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        with flag_override(config.hydra, ["readonly", "struct"], False):
            if self._keeps_launcher:
                config.hydra.launcher = Manifest(Path(config.hydra.sweep.dir)).launcher
            for override in self._for_launcher:
                if (key := override.partition("=")[0]).split(".")[2] not in config.hydra.launcher:
                    raise SettingError(key, "this sweep's launcher has no such setting.")
            config.hydra = OmegaConf.merge(config.hydra, OmegaConf.from_dotlist(self._for_launcher).get("hydra", {}))
        self._supervisor: Any = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        manifest = self._supervisor.manifest
        if compared := sorted(typed_values(self._for_jobs).keys() & {"seed", *manifest.swept_keys()}):
            raise SettingError(compared[0], "is what this sweep compares, so one value cannot serve every job.")
        if self._for_jobs:
            self._override_jobs(manifest)
        manifest.save()
        jobs = list(manifest.jobs.values())
        self._supervisor.announce(jobs)
        self._supervisor.run(jobs, has_overrides=False)

    def _override_jobs(self, manifest: Manifest) -> None:
        from rltrain.config.parsing import parse

        unchanged = 0
        for job in manifest.jobs.values():
            config, folder = overridden(job.config, self._for_jobs), manifest.folder_of(job)
            config = parse(config).to_dict()
            trained = with_budget(job.config, manifest.least_budget(job))
            check_same_run(trained, config, clock_of(folder.summary())[0], folder.path)
            if folder.has_finished(goal_of(config)) and evaluation_settings(config) == evaluation_settings(job.config):
                unchanged += 1
                job.config["trainer"]["stop_at_return"] = config["trainer"]["stop_at_return"]
                job.config = with_budget(job.config, budget_of(config))
            else:
                job.config = config
        if unchanged:
            log.warning("%d of the jobs have finished, and keep their settings and scores.", unchanged)
