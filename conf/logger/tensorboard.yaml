_target_: rltrain.TensorBoardLogger
