"""The run folder: checkpoints, curves, the summary, and what the terminal shows."""
