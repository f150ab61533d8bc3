# Loss-adjusted prioritization (Fujimoto et al. 2020): max(|error|, 1) ** 0.4, no weights, and a Huber loss.
_target_: rltrain.ReplayBuffer
capacity: 1_000_000
n_step: 1
reward_clip: null
hindsight: null
min_priority: 1.0
per:
  _target_: rltrain.PerConfig
  alpha: 0.4
  beta_0: 0.0
  beta_final: 0.0
