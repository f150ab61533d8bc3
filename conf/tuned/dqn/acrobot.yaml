# @package _global_
sampler:
  num_envs: 4
network:
  hidden: [128, 128]
normalizer:
  observations: true
buffer:
  capacity: 100_000
  n_step: 3
  per:
    normalize: batch
agent:
  huber: false
  lr: 2.0e-3
  final_lr_fraction: 0.02
  target_every_updates: 100
  epsilon_final: 0.02
  exploration_fraction: 0.1
trainer:
  total_steps: 100_000
  updates_per_step: 0.4
  batch_size: 128
