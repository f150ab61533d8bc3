"""Brings what earlier releases stored up to the present format, so that every reader knows only that one.

Each stored file carries the number of its format, and the function that reads it passes it through here.
"""

from rltrain.storage.migrations.checkpoints import migrate_checkpoint
from rltrain.storage.migrations.configs import migrate_config
from rltrain.storage.migrations.runs import config_format, migrate_summary
from rltrain.storage.migrations.sweeps import migrate_fixed_overrides, migrate_manifest

__all__ = [
    "FORMAT",
    "config_format",
    "migrate_checkpoint",
    "migrate_config",
    "migrate_fixed_overrides",
    "migrate_manifest",
    "migrate_summary",
]

FORMAT = 3
