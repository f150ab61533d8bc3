_target_: rltrain.runs.loggers.NoLogger
