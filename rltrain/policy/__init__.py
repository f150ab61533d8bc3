"""Loads and exports a saved policy."""
