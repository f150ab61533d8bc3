# @package _global_
defaults:
  - override /buffer: uniform
agent:
  _target_: rltrain.agents.IQL
  gamma: 0.99
  lr: 1.0e-3
  final_lr_fraction: 0.0
  max_grad_norm: null
  expectile: 0.85
  beta: 0.5
  target_rate: 0.05
network:
  hidden: [128, 128]
  layer_norm: true
normalizer:
  observations: true
  rewards: true
  clip: 5.0
trainer:
  learning_starts: 0
