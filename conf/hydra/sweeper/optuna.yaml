_target_: rltrain.OptunaSearch
n_trials: 20
n_jobs: null
direction: maximize
storage: null
study_name: rltrain
params: null
# Stops a trial that is below the median after a quarter, or a half, of its steps.
prune: false
# For each env that is averaged over, the scores that count as 0 and 1.
ranges: {}
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
  n_startup_trials: 8
