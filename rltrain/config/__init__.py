"""Hydra: from a command line to a plain config, `_target_` nodes, and comparing configs."""

from importlib import resources
from pathlib import Path

CONF = Path(str(resources.files("rltrain.conf")))
"""The folder of the built-in config files."""
