"""Errors, trees, seeds, value ranges and finding classes: what every other folder may use."""
