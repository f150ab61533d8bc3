# @package _global_
agent:
  _target_: rltrain.agents.DQN
  double: true
  dueling: false
  huber: true
  gamma: 0.99
  lr: 5.0e-4
  final_lr_fraction: 0.1
  max_grad_norm: 10.0
  adam_epsilon: 1.0e-8
  target_every_updates: 250
  target_rate: 1.0
  epsilon_start: 1.0
  epsilon_final: 0.05
  exploration_fraction: 0.2
trainer:
  batch_size: 64
  updates_per_step: 0.5
