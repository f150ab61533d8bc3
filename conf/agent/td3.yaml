# @package _global_
defaults:
  - override /buffer: uniform
agent:
  _target_: rltrain.agents.TD3
  gamma: 0.99
  lr: 3.0e-4
  final_lr_fraction: 1.0
  max_grad_norm: null
  huber: null
  critic_hidden: null
  actor_every_updates: 2
  target_rate: 0.005
  exploration_noise: 0.1
  target_noise: 0.2
  target_noise_clip: 0.5
