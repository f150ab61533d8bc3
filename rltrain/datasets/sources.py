"""Finds and hashes what `data.source` names."""

import functools
import hashlib
import importlib.util
import re
from pathlib import Path

from rltrain.datasets.dataset import KEY
from rltrain.datasets.minari_format import folder_of_id
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.imports import install_command, require_extra


def locate_source(name: str) -> Path:
    """An `.npz` file, or the folder that holds a Minari data set's files."""
    path = Path(name).expanduser().absolute()
    if path.is_file() and path.suffix.lower() == ".npz":
        return path
    if path.is_file() and not (path.parent / "metadata.json").is_file():
        raise SettingError(KEY, f"{name} is neither an .npz file nor a Minari data set. numpy.savez writes the first.")
    is_id = not path.exists() and re.fullmatch(r"[\w-]+(/[\w-]+)*-v\d+", name)
    if not (path.exists() or is_id):
        nearby = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise SettingError(KEY, f"there is no file or folder {name}.{nearby}")
    require_extra("minari", KEY, "a Minari data set")
    path = folder_of_id(name).absolute() if is_id else path.parent if path.is_file() else path
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return folder
    # Minari downloads from Hugging Face, whose client is an extra of its own.
    install = "" if importlib.util.find_spec("huggingface_hub") else f"{install_command('minari[hf]')} && "
    hint = f" To fetch it, run: {install}minari download {name}" if is_id else ""
    raise SettingError(KEY, f"there is no Minari data set in {path}.{hint}")


def hash_of_source(path: Path) -> str:
    """Minari's metadata is left out, since a new description changes no step."""
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    kept = (file for file in files if file.is_file() and file.name != "metadata.json" and not file.name.startswith("."))
    total = hashlib.sha256()
    for file in kept:
        total.update(_file_digest(file, (stat := file.stat()).st_mtime_ns, stat.st_ctime_ns, stat.st_size))
    return f"sha256-{total.hexdigest()[:16]}"


@functools.cache
def _file_digest(path: Path, *version: int) -> bytes:
    """Cached, since each job of a sweep asks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
