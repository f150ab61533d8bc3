"""Runs an engine's envs in threads or processes."""
