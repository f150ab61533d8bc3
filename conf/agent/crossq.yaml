# @package _global_
defaults:
  - override /buffer: uniform
agent:
  _target_: rltrain.agents.CrossQ
  gamma: 0.99
  lr: 1.0e-3
  final_lr_fraction: 1.0
  max_grad_norm: null
  huber: null
  critic_hidden: null
  actor_every_updates: 3
  initial_temperature: 1.0
  entropy_per_action: -1.0
