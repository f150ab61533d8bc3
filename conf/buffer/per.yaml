_target_: rltrain.ReplayBuffer
capacity: 1_000_000
n_step: 1
reward_clip: null
hindsight: null
# Your own rule from a batch and its TD errors to priorities.
priority:
  _target_: null
per:
  _target_: rltrain.PerConfig
  alpha: 0.6
  beta_0: 0.4
  beta_final: 1.0
  n_opts_final: null
  normalize: all
  epsilon: 1.0e-6
