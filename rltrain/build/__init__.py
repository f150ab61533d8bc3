"""Checks a config, and builds a run's parts from it. No part sees the whole config."""
