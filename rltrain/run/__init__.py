"""One run from start to end: building its parts from a config, training, evaluating and recording."""
