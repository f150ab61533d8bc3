# @package _global_
defaults:
  - override /buffer: rollout
agent:
  _target_: rltrain.agents.PPO
  gamma: 0.99
  lr: 3.0e-4
  final_lr_fraction: 0.1
  max_grad_norm: 0.5
  clip_range: 0.2
  value_weight: 0.5
  entropy_weight: 0.0
  initial_std: 0.6
sampler:
  num_envs: 8
  steps_per_collect: 125
normalizer:
  observations: true
  rewards: true
trainer:
  batch_size: 125
  learning_starts: null
  updates_per_step: null
