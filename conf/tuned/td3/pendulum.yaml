# @package _global_
network:
  hidden: [64, 64]
buffer:
  capacity: 20_000
agent:
  gamma: 0.98
  lr: 1.0e-3
  final_lr_fraction: 0.1
trainer:
  total_steps: 20_000
  batch_size: 128
  eval_every: 2000
