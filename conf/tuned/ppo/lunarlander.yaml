# @package _global_
sampler:
  num_envs: 16
  steps_per_collect: 250
network:
  hidden: [64, 64]
  activation: tanh
buffer:
  gae_lambda: 0.98
  epochs: 8
agent:
  gamma: 0.999
  lr: 1.0e-3
  final_lr_fraction: 0.02
  entropy_weight: 0.01
trainer:
  total_steps: 1_000_000
  batch_size: 250
  eval_every: 100_000
  log_every: 4000
