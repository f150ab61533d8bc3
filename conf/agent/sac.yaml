# @package _global_
defaults:
  - override /buffer: uniform
agent:
  _target_: rltrain.agents.SAC
  gamma: 0.99
  lr: 3.0e-4
  final_lr_fraction: 1.0
  max_grad_norm: null
  huber: null
  critic_hidden: null
  actor_every_updates: 1
  target_rate: 0.005
  initial_temperature: 1.0
  entropy_per_action: -1.0
