"""Hydra: from a command line to a plain config, `_target_` nodes, and comparing configs."""
