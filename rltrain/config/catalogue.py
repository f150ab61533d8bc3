"""The built-in config files, and the keys that they define."""

from importlib import resources
from pathlib import Path

import yaml

from rltrain.utils.trees import walk

CONF = Path(str(resources.files("rltrain.conf")))
GROUPS = ("env", "agent", "buffer", "sampler", "network", "optimizer", "logger", "tuned")


def known_keys() -> dict[str, list[str]]:
    """Each key, with the options that have it, such as `buffer=per`. Keys that are always there have none."""
    keys: dict[str, list[str]] = {}
    for file in [CONF / "config.yaml", *sorted(CONF.glob("*/*.yaml"))]:
        text, group = file.read_text("utf-8"), file.parent.name if file.parent != CONF else ""
        if group in ("hydra", "priorities", "budget"):
            continue
        content = _keys_only(yaml.safe_load(text) or {})
        content.pop("defaults", None)
        for path, _ in walk(content if text.startswith("# @package _global_") or not group else {group: content}):
            options = keys.setdefault(".".join(path), [])
            if path[0] == group:
                options.append(f"{group}={file.stem}")
    return keys


def _keys_only(node: dict[str, object]) -> dict[str, object]:
    return {key: _keys_only(value) if isinstance(value, dict) and value else 0 for key, value in node.items()}
