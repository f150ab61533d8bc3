# @package _global_
sampler:
  num_envs: 5
network:
  hidden: [64, 64]
normalizer:
  observations: true
buffer:
  capacity: 50_000
  n_step: 12
  per:
    normalize: batch
agent:
  dueling: true
  huber: false
  lr: 2.0e-3
  final_lr_fraction: 0.02
  target_every_updates: 20
  # With little noise, many seeds settle for drifting off the track.
  epsilon_final: 0.65
  exploration_fraction: 0.04
trainer:
  total_steps: 50_000
  learning_starts: 500
  updates_per_step: 0.2
  batch_size: 128
  eval_every: 1000
  eval_envs: 10
