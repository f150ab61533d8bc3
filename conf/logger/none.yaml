_target_: rltrain.NoLogger
