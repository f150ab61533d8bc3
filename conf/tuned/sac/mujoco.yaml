# @package _global_
normalizer:
  observations: true
agent:
  lr: 1.0e-3
  final_lr_fraction: 0.3
  target_rate: 0.01
  actor_every_updates: 2
  initial_temperature: 0.2
trainer:
  total_steps: 100_000
  learning_starts: 5000
  eval_episodes: 5
