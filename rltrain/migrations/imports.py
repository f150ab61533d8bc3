"""Lets users' code import a module by the path that it had in an earlier release."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    **{name: f"base.{name}" for name in ("errors", "imports", "seeding", "settings", "trees")},
    **{f"games.{name}": f"sampler.games.{name}" for name in ("match", "minimax", "outcomes")},
    **{f"sampling.{name}": f"sampler.{name}" for name in ("core", "episodes", "hooks", "modes", "random_play")},
    "analysis.export": "policy.export",
    "analysis.policy": "policy.loading",
    "cluster.settings": "distributed.settings",
    "envs.buffers": "data.env_output",
    "envs.spaces": "data.spaces",
    "replay.batch": "data.batch",
    "runs.archive": "storage.archive",
    "runs.checkpoints": "storage.checkpoints",
    "runs.folder": "storage.folder",
    "runs.loggers": "logs.loggers",
    "sampling.sampler": "sampler.direct",
    "sampling.trajectory": "data.trajectory",
}
_PACKAGES = {path.rpartition(".")[0] for path in _MOVED} - {""}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        top, _, rest = fullname.partition(".")
        if top == "rltrain" and (rest in _MOVED or rest in _PACKAGES):
            return ModuleSpec(fullname, self, is_package=rest in _PACKAGES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if path := _MOVED.get(module.__name__.removeprefix("rltrain.")):
            # The import system hands out whatever is in `sys.modules` once this returns.
            sys.modules[module.__name__] = import_module(f"rltrain.{path}")


def keep_old_imports_working() -> None:
    """Asked last, so that only a path that no longer exists gets here."""
    sys.meta_path.append(_OldPaths())
