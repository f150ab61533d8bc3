"""Collection and sweeps on Ray. Nothing here imports Ray until it is to run."""
