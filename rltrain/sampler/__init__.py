"""Steps envs into trajectories."""
