"""Sweeps: which folder each job has, how it is launched and stopped, and the search with Optuna."""
