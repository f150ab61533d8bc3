"""Puts the supervisor around whichever launcher Hydra builds, and lets Hydra build rltrain's own sweepers."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.utils import instantiate
from omegaconf import DictConfig

from rltrain.sweeps.size import check_grid
from rltrain.sweeps.supervisor import Supervisor
from rltrain.utils.errors import SettingError


def allow_own_launcher_configs() -> None:
    """Ours bear the plugins' names, so that they are there to give advice when a plugin is not installed."""
    warnings.filterwarnings("ignore", r"\s*'hydra/launcher/\w+' is validated against ConfigStore schema")


def _split_if_small_enough(overrides: list[Override], max_batch_size: int | None) -> Any:
    check_grid(overrides)
    return BasicSweeper.split_arguments(overrides, max_batch_size)


@contextlib.contextmanager
def supervising() -> Iterator[list[Supervisor]]:
    """The list gets the supervisor, if the command turns out to be a sweep."""
    plugins: Any = Plugins.instance()
    supervisors: list[Supervisor] = []
    allow_own_launcher_configs()

    def build(node: DictConfig) -> Any:
        # Hydra itself takes plugins only from a package called `hydra_plugins`.
        if node._target_.startswith("rltrain."):
            return instantiate(node, _recursive_=False)
        plugin = Plugins._instantiate(plugins, node)
        # Hydra loads its plugins' modules anew, so their classes are not the ones that an import gives.
        if type(plugin).__name__ == BasicSweeper.__name__:
            # The supervisor composes every job anyway, and composing is slow.
            vars(plugin).update(validate_batch_is_legal=len, split_arguments=_split_if_small_enough)
        return plugin

    def supervise(hydra_context: Any, task_function: Any, config: DictConfig) -> Supervisor:
        if config.hydra.sweep._get_node("subdir")._value() != "${hydra.job.num}":
            raise SettingError("hydra.sweep.subdir", "is unused: each job's folder is named for what varies.")
        supervisor = Supervisor(lambda task: Plugins.instantiate_launcher(plugins, hydra_context, task, config), held)
        supervisor.setup(hydra_context=hydra_context, task_function=task_function, config=config)
        supervisors.append(supervisor)
        return supervisor

    with contextlib.ExitStack() as held:
        plugins._instantiate, plugins.instantiate_launcher = build, supervise
        try:
            yield supervisors
        finally:
            del plugins._instantiate, plugins.instantiate_launcher
