# @package _global_
agent:
  _target_: rltrain.agents.Rainbow
  categorical: true
  noisy: true
  double: true
  dueling: true
  huber: true
  atoms: 51
  v_min: -10.0
  v_max: 10.0
  noisy_sigma: 0.5
  head_hidden: 128
  gamma: 0.99
  lr: 5.0e-4
  final_lr_fraction: 0.1
  max_grad_norm: 10.0
  adam_epsilon: 1.0e-8
  target_every_updates: 250
  target_rate: 1.0
  epsilon_start: 1.0
  epsilon_final: 0.01
  exploration_fraction: 0.1
normalizer:
  # Scaling keeps returns within the support.
  rewards: true
buffer:
  n_step: 3
trainer:
  batch_size: 64
  updates_per_step: 0.5
