_target_: rltrain.OptunaSearch
n_trials: 20
n_jobs: null
direction: maximize
storage: null
study_name: rltrain
params: null
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
  n_startup_trials: 8
