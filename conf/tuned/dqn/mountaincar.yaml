# @package _global_
sampler:
  num_envs: 4
network:
  hidden: [128, 128]
normalizer:
  observations: true
buffer:
  capacity: 120_000
  n_step: 3
  per:
    normalize: batch
agent:
  lr: 2.0e-3
  final_lr_fraction: 0.02
  target_every_updates: 200
  huber: false
  epsilon_final: 0.02
  exploration_fraction: 0.01
trainer:
  total_steps: 120_000
  updates_per_step: 0.25
  batch_size: 128
