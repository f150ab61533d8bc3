"""Describes the task that a config stands for now, and follows it while a run trains."""

import contextlib
import functools
import glob
import hashlib
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rltrain.config.schema import Config
from rltrain.config.secrets import comparison_tags, is_reference, value_of
from rltrain.inspection.script import ScriptValues
from rltrain.inspection.source import reachable_code
from rltrain.run.provenance import users_code
from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.task import OPPONENT, Task, evaluated_env, evaluation_settings, saved_opponent, targets_in
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import is_in_script, locate
from rltrain.utils.trees import leaves, texts_in
from rltrain.utils.users_code import hash_of, short_hash, shown_name

VARIABLE = "the environment variable "

# Of a larger folder only the first files count, and of more data only the sizes and modification times.
_MOST_FILES, _MOST_BYTES = 10_000, 1 << 30
_NEVER_DATA = ("_target_", "score", "index_kwarg", "drop_keys")
_GYMNASIUMS_OWN = ("gymnasium.", "ale_py.", "minatar.")

_written: defaultdict[str, set[str]] = defaultdict(set)
"""By env id, the globals that it has changed in this process. A cache that one run filled looks constant to the next."""


class _Inputs:
    """What one `env` section reads: code, data files, and the values of a script or a notebook."""

    def __init__(self, env: dict[str, Any], seed: int, in_script: bool) -> None:
        targets, self._seed, self._roots = targets_in(env), seed, dict[str, Any]()
        for name, spec in _registrations(targets).items():
            self._roots[f"the registration of {name}"] = [spec.entry_point, spec.kwargs, spec.max_episode_steps]
            targets += [spec.entry_point] if isinstance(spec.entry_point, str) else []
        for name in filter(is_in_script, targets):
            with contextlib.suppress(RltrainError):
                self._roots[name] = locate("", name)
        live = ScriptValues(self._roots, seed)
        arguments = [(key, text) for key, text in texts_in(env | {"id": None}) if key not in _NEVER_DATA]
        # An argument such as `reward: rewards:shaped` may name code too.
        named = [text for _, text in arguments if re.fullmatch(r"[\w.]+:[\w.]+", text)]
        self.code = reachable_code([*targets, *named, *live.importable])
        # Only a script can have assigned to another module's constants.
        self._constants = sorted(self.code.constants) if in_script else []
        texts = self.code.texts | live.texts | {text for _, text in arguments}
        self.paths = {shown_name(path): path for path in _joined_paths(texts, {Path.cwd(), *self.code.folders})}
        for key, text in arguments:
            with contextlib.suppress(RltrainError, RuntimeError):
                path = Path(str(value_of(key, text)) if is_reference(text) else text).expanduser()
                if _is_data(path) or _is_data_folder(key, path):
                    self.paths.pop(shown_name(path.resolve()), None)
                    self.paths[text] = path

    def values(self) -> dict[str, str]:
        constants = {}
        for module, *names in self._constants:
            with contextlib.suppress(KeyError, AttributeError):
                constants[".".join([module, *names])] = functools.reduce(getattr, names, sys.modules[module])
        return ScriptValues(self._roots | constants, self._seed).digests

    def contents(self) -> dict[str, str]:
        return self.code.digests | self.values() | {name: _hash_of_data(_stats(p)) for name, p in self.paths.items()}


class TaskWatch:
    """Tells an env's inputs from its outputs, by what changes while it runs."""

    def __init__(self, config: Config, earlier: Task | None = None, in_script: bool = False) -> None:
        """`earlier` is the run's stored task. `in_script` is whether `rltrain.train` asked for the run."""
        stored = config.to_dict()
        env, training_env = evaluated_env(stored), config.env.without("eval_kwargs").to_dict()
        evaluated = _Inputs(env, config.seed, in_script)
        trained = evaluated if env == training_env else _Inputs(training_env, config.seed, in_script)
        self._inputs, self._written = {evaluated, trained}, _written[str(config.env.id)]
        contents = evaluated.contents()
        training = contents if trained is evaluated else trained.contents()
        variables = {VARIABLE + name: tag for name, tag in comparison_tags(env).items() if name in os.environ}
        self.task = Task(
            evaluation_settings(stored),
            training | contents | variables,
            evaluated.code.files | {name: digest for name, digest in users_code(env).items() if name in contents},
            training_only=[name for name in training if name not in contents],
            written=sorted({*self._written, *(earlier.written if earlier else ())}),
        )
        if opponent := saved_opponent(stored):
            self.task.sources[OPPONENT] = opponent
            self.task.contents |= _weights_of(opponent)
        self._paths = trained.paths | evaluated.paths
        self._stats = {name: _stats(path) for name, path in self._paths.items()}
        self._values = self._live_values()
        in_training = {*training, *trained.code.files, *targets_in(training_env)}
        self.env_edits = [name for name in earlier.edits(self.task) if name in in_training] if earlier else []
        """The code and data of the training env that have changed since `earlier`."""
        self.evaluation_changes = earlier.changes(self.task) if earlier else []

    def note_writes(self) -> None:
        """Counts the files and globals that have changed since the last check as the env's own output."""
        values = self._live_values()
        self._written |= {name for name in values | self._values if values.get(name) != self._values.get(name)}
        self.task.written = sorted({*self.task.written, *self._written, *self._touched_files()})

    def note_edits(self) -> None:
        """Counts the files that have changed since the last check as edits to the task."""
        for name in self._touched_files():
            self.task.contents[name] = _hash_of_data(self._stats[name])

    def _live_values(self) -> dict[str, str]:
        return {name: digest for inputs in self._inputs for name, digest in inputs.values().items()}

    def _touched_files(self) -> list[str]:
        before = self._stats
        self._stats = {name: _stats(path) for name, path in self._paths.items() if name not in self.task.written}
        return [name for name, stats in self._stats.items() if stats != before[name]]


def _registrations(targets: list[str]) -> dict[str, Any]:
    """Those of a user's own envs. Gymnasium's are left out, since they have versions in their ids."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    specs = {target: registry[target] for target in targets if target in registry}
    return {name: spec for name, spec in specs.items() if not str(spec.entry_point).startswith(_GYMNASIUMS_OWN)}


def _joined_paths(texts: set[str], roots: set[Path]) -> Iterator[Path]:
    """The data files that code can open by joining these strings, as in `HERE / "data" / f"{split}.csv"`.

    Where it has a folder and an ending, but no name that fits between them, the result is a pattern.
    """
    texts = {os.path.expanduser(text) for text in texts if re.fullmatch(r"[^\n\0]{1,200}", text)}
    files = {text for text in texts if re.search(r"\.\w{1,8}$", text)}
    endings = {text.lstrip("*") for text in files if re.fullmatch(r"[*._][^/]*", text)}
    words, folders = {name for text in texts - files for name in (text, text.lstrip("/")) if name}, set[Path]()
    for _ in range(2):
        parents = {*roots, *(root.parent for root in roots), *folders}
        joined = (parent / name for parent in parents for word in words for name in (word, os.path.dirname(word)))
        folders = {path.resolve() for path in joined if os.path.isdir(path)} - parents | folders
    for folder in roots | folders:
        named = [folder / name for text in files if text[0] != "*" for name in (text, text.lstrip("/"))]
        for ending in endings:
            fitting = [path for word in words if _is_data(path := folder / (word + ending))]
            named += fitting or ([] if folder in roots else [folder / f"*{ending}"])
        yield from (Path(os.path.normpath(path)) for path in named if _is_data(path))


def _is_data(path: Path) -> bool:
    return path.suffix != ".py" and any(map(os.path.isfile, _files_of(path, in_folder=False)))


def _files_of(path: Path, in_folder: bool) -> Iterator[Path]:
    if "*" in path.name:
        return map(Path, glob.iglob(str(path), recursive=True))
    return path.rglob("*") if in_folder else iter([path])


def _is_data_folder(key: str, path: Path) -> bool:
    """A plain word, as in `split=test`, may be a folder's name by chance. The current folder holds much besides data."""
    is_meant = len(path.parts) > 1 or re.search("dir|path|folder|root|data", key.lower())
    return bool(is_meant) and os.path.isdir(path) and not Path.cwd().is_relative_to(path.resolve())


def _stats(path: Path) -> tuple[tuple[Path, str, int, int], ...]:
    """Each file's path, name within the folder, size and modification time."""
    stats = []
    for file in sorted(itertools.islice(_files_of(path, path.is_dir()), _MOST_FILES)):
        name = file.relative_to(path) if file.is_relative_to(path) else Path(file.name)
        with contextlib.suppress(OSError):
            if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
                stats.append((file.absolute(), name.as_posix(), file.stat().st_size, file.stat().st_mtime_ns))
    return tuple(stats)


@functools.lru_cache(64)
def _hash_of_data(stats: tuple[tuple[Path, str, int, int], ...]) -> str:
    """Cached, since each job of a sweep asks."""
    if sum(size for _, _, size, _ in stats) > _MOST_BYTES:
        return short_hash([stat[1:] for stat in stats])
    digests = []
    for path, name, _, _ in stats:
        with contextlib.suppress(OSError), path.open("rb") as file:
            digests.append((name, hashlib.file_digest(file, "sha256").hexdigest()))
    return short_hash(digests)


def _weights_of(opponent: str) -> dict[str, str]:
    """Empty if they cannot be read, which is reported when the opponent is built."""
    with contextlib.suppress(RltrainError, OSError):
        weights = Checkpoints(Path(opponent)).load_latest(["policy"])["policy"]["weights"]
        return {OPPONENT: short_hash([hash_of(array.tobytes()) for array in leaves(weights)])}
    return {}
