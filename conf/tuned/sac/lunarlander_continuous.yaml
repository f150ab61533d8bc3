# @package _global_
sampler:
  num_envs: 4
network:
  hidden: [128, 128]
normalizer:
  observations: true
buffer:
  capacity: 200_000
  n_step: 3
agent:
  lr: 1.5e-3
  final_lr_fraction: 0.1
  target_rate: 0.01
  actor_every_updates: 2
trainer:
  total_steps: 200_000
  learning_starts: 5000
  updates_per_step: 0.5
  batch_size: 128
  eval_every: 20_000
