"""Which code a run was made with."""

import contextlib
import subprocess
from collections.abc import Iterator
from typing import Any

from rltrain.config.secrets import salted_digests
from rltrain.inspection.script import code_digest
from rltrain.inspection.source import file_name, imports_in, is_installed, module_file, parsed, source_of, syntax
from rltrain.storage.manifest import Job
from rltrain.storage.task import module_of, targets_in
from rltrain.system import shell
from rltrain.system.toolchain import find_program
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import is_in_script, locate
from rltrain.utils.users_code import hash_of, short_hash


def users_code(config: dict[str, Any]) -> dict[str, str]:
    """The hash of each of the user's modules that the config names, and of theirs that those import."""
    hashes = {name: hash_of(source) for name, source in _sources(config)}
    # The rest of a script or a notebook is no part of the run.
    for name in filter(is_in_script, _targets(config)):
        with contextlib.suppress(RltrainError, OSError, TypeError):
            hashes[name] = code_digest(locate("", name))
    return dict(sorted(hashes.items()))


def provenance_of(job: Job, config: dict[str, Any], earlier: dict[str, Any] | None) -> dict[str, Any]:
    """How a run was first started. Each later start is added to the `earlier` record under `resumes`."""
    start = {
        "command": shell.join(job.command),
        "commit": _git_commit(),
        "tuned": job.tuned,
        "files": users_code(config),
        "syntax": _users_syntax(config),
        "config_files": job.config_files,
        "variables": salted_digests(config),
    }
    return earlier | {"resumes": [*earlier["resumes"], start]} if earlier else start | {"resumes": []}


def edited_files(config: dict[str, Any], summary: dict[str, Any]) -> list[str]:
    """The user's files whose code has changed since the run began."""
    provenance = summary.get("provenance") or {"files": {}, "syntax": {}}
    same = dict(_users_syntax(config).items() & provenance["syntax"].items())
    hashes = provenance["files"]
    return [name for name, new in users_code(config).items() if hashes.get(name, new) != new and name not in same]


def _users_syntax(config: dict[str, Any]) -> dict[str, str]:
    """A digest of each of the user's modules that comments, docstrings and layout do not change."""
    return {name: short_hash(syntax(parsed(source))) for name, source in sorted(_sources(config))}


def _git_commit() -> str | None:
    """Of the current folder, with `-dirty` if tracked files differ from it."""
    if git := find_program("git"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = [git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode().strip()
    return None


def _targets(config: dict[str, Any]) -> list[str]:
    """A logger changes nothing that is learned."""
    reward = str(config.get("data", {}).get("reward"))
    return targets_in(config | {"logger": None}) + ([reward] if ":" in reward else [])


def _sources(config: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
    """Installed packages have versions, and are left out."""
    waiting, seen = [module_of(name) for name in _targets(config) if not is_in_script(name)], set()
    while waiting:
        module = waiting.pop()
        if module not in seen and (file := module_file(module)) and file.is_file() and not is_installed(file):
            yield file_name(module, file), (source := source_of(module, file))
            waiting += (name for _, target, run in imports_in(parsed(source), module, file) for name in (target, run))
        seen.add(module)
