# @package _global_
sampler:
  steps_per_collect: 50
network:
  hidden: [64, 64]
  activation: tanh
buffer:
  gae_lambda: 0.8
agent:
  gamma: 0.98
  lr: 1.0e-3
  final_lr_fraction: 0.02
trainer:
  total_steps: 100_000
  batch_size: 200
