"""Runs programs on a GPU, as CUDA graphs."""
