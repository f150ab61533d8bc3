"""What is kept on disk: a run's folder, its checkpoints, and a sweep's manifest."""
