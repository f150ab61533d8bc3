"""The YAML of a stored config. It is read as OmegaConf reads it, without the wait for OmegaConf's import."""

import re
from pathlib import Path
from typing import Any

import yaml

from rltrain.utils.trees import map_text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if key.tag == self.DEFAULT_SCALAR_TAG]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"found duplicate key {max(keys, key=keys.count)}")
        return super().construct_mapping(node, deep)


# PyYAML takes 1e-3 for text, and 2025-01-01 for a date.
_EXPONENT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
for _name in ("Path", "PosixPath", "WindowsPath"):
    _Loader.add_constructor(
        f"tag:yaml.org,2002:python/object/apply:pathlib.{_name}",
        lambda loader, node: Path(*loader.construct_sequence(node)),  # type: ignore[arg-type]
    )


def read_yaml(path: Path) -> Any:
    with path.open(encoding="utf-8") as file:
        # The copy gives each alias a value of its own, and raises `RecursionError` for one that holds itself.
        return map_text(lambda _, text: text, yaml.load(file, _Loader))


def as_yaml(config: dict[str, Any]) -> str:
    from omegaconf import OmegaConf

    return OmegaConf.to_yaml(config)
