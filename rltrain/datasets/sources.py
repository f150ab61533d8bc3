"""Finds and hashes what `data.source` names."""

import functools
import glob
import hashlib
import importlib.util
import re
from pathlib import Path

from rltrain.datasets.dataset import KEY
from rltrain.datasets.minari_format import folder_of_id
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.imports import install_command, require_extra

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")


def is_table(source: str | Path) -> bool:
    return Path(source).suffix.lower() in _TABLE_SUFFIXES and not Path(source).is_dir()


def matching_files(source: Path) -> list[Path]:
    """The file of that very name, or else those that it matches as a glob."""
    matches = [source] if source.is_file() else map(Path, sorted(glob.glob(str(source), recursive=True)))
    return [path for path in matches if path.is_file()]


def locate_source(name: str) -> Path:
    """An `.npz` file, a table or a glob of tables, or the folder that holds a Minari data set's files."""
    path = Path(name).expanduser().absolute()
    if is_table(path):
        # The current folder's name is no part of the pattern.
        pattern = path if path.is_file() else Path(glob.escape(str(Path.cwd())), Path(name).expanduser())
        if matching_files(pattern):
            require_extra("tables", KEY, "a CSV or Parquet file")
            return pattern
    elif "*" in path.name and not path.exists():
        raise SettingError(KEY, f"a glob must end in .csv or .parquet, and {name} does not.")
    if path.is_file() and path.suffix.lower() == ".npz":
        return path
    if path.is_file() and not (path.parent / "metadata.json").is_file():
        hint = 'Save a spreadsheet as "CSV UTF-8", or arrays with numpy.savez.'
        raise SettingError(KEY, f"{name} is neither a .csv, .parquet or .npz file nor a Minari data set. {hint}")
    is_minari = (path / "data").is_dir() or (path / "metadata.json").is_file()
    if not is_minari and (table := next(filter(is_table, sorted(path.glob("*"))), None)):
        raise SettingError(KEY, f"{name} is a folder. For its tables, write {Path(name, '*' + table.suffix)}")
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
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*")) if file.is_file() and not file.name.startswith("."))
        kept = [file for file in files if file.name != "metadata.json"]
    else:
        kept = matching_files(path)
    total = hashlib.sha256()
    for file in kept:
        total.update(_file_digest(file, (stat := file.stat()).st_mtime_ns, stat.st_ctime_ns, stat.st_size))
    return f"sha256-{total.hexdigest()[:16]}"


@functools.cache
def _file_digest(path: Path, *version: int) -> bytes:
    """Cached, since each job of a sweep asks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
