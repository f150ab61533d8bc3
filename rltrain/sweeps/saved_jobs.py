"""`rltrain resume SWEEP`: goes on with every job in `sweep.json`."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override

from rltrain.config.comparing import check_same_run, goal_of
from rltrain.config.composed import overridden
from rltrain.config.schema import Config
from rltrain.storage.manifest import Manifest
from rltrain.storage.task import evaluation_settings
from rltrain.sweeps.supervisor import Supervisor
from rltrain.utils.budget import clock_of
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values

log = logging.getLogger(__name__)


class ResumedSweep(Supervisor):
    """It serves as its own sweeper. The jobs need no composing, but a launcher works only within a Hydra sweep."""

    def __init__(self, context: HydraContext, config: DictConfig, overrides: list[str], held: ExitStack) -> None:
        """`overrides` choose another launcher, change the saved one's settings, or apply to every job."""
        settings = [word for word in overrides if word.startswith("hydra.launcher.")]
        self._overrides = [word for word in overrides if not word.startswith(("hydra/launcher=", "hydra.launcher."))]
        with flag_override(config.hydra, ["readonly", "struct"], False):
            if "hydra/launcher" not in typed_values(overrides):
                config.hydra.launcher = Manifest(Path(config.hydra.sweep.dir)).launcher
            if unknown := [key for key in typed_values(settings) if key.split(".")[2] not in config.hydra.launcher]:
                raise SettingError(unknown[0], "this sweep's launcher has no such setting.")
            config.hydra = OmegaConf.merge(config.hydra, OmegaConf.from_dotlist(settings).get("hydra", {}))
        super().__init__(context, config, overrides, held)

    def sweep(self, arguments: list[str]) -> None:
        if compared := sorted(typed_values(self._overrides).keys() & {"seed", *self.manifest.swept_keys()}):
            raise SettingError(compared[0], "is what this sweep compares, so one value cannot serve every job.")
        if self._overrides:
            _override_jobs(self.manifest, self._overrides)
        self.manifest.save()
        # With no overrides to compose, the launcher needs none of the user's config files.
        self.run([replace(job, overrides=[]) for job in self.manifest.jobs.values()], announce=True)


def _override_jobs(manifest: Manifest, overrides: list[str]) -> None:
    """A job that stays finished takes only the new goal, so that its config still describes how it was trained."""
    from rltrain.config.parsing import parse

    unchanged = 0
    for job in manifest.jobs.values():
        old, new, folder = (
            Config.from_dict(job.config),
            parse(overridden(job.config, overrides)),
            manifest.folder_of(job),
        )
        shortest, stored = old.updated({old.budget.key: manifest.least_budget(job)}).to_dict(), new.to_dict()
        check_same_run(shortest, stored, clock_of(folder.summary())[0], folder.path)
        if folder.has_finished(goal_of(stored)) and evaluation_settings(stored) == evaluation_settings(job.config):
            unchanged += 1
            new = old.updated({new.budget.key: new.budget.length, "trainer.stop_at_return": new.budget.target_return})
        job.config = new.to_dict()
    if unchanged:
        log.warning("%d of the jobs have finished, and keep their settings and scores.", unchanged)
