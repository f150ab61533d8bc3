# @package _global_
sampler:
  num_envs: 16
network:
  hidden: [64]
buffer:
  capacity: 100_000
  per:
    normalize: batch
agent:
  gamma: 0.95
  dueling: true
  huber: false
  lr: 1.0e-2
  final_lr_fraction: 0.0
  target_every_updates: 50
  epsilon_final: 0.2
  exploration_fraction: 0.3
trainer:
  total_steps: 100_000
  updates_per_step: 0.0625
  batch_size: 128
  eval_every: 20_000
  eval_episodes: 100
  eval_envs: 20
