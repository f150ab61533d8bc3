"""The direct sampler: its core, hooks, trajectory buffers and execution modes."""
