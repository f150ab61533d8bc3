_target_: rltrain.MlflowLogger
# null is $MLFLOW_TRACKING_URI, or else MLflow's default store in the current folder.
tracking_uri: null
experiment: rltrain
