_target_: rltrain.runs.loggers.TensorBoardLogger
