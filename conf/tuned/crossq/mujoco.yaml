# @package _global_
normalizer:
  observations: true
agent:
  final_lr_fraction: 0.3
  initial_temperature: 0.2
trainer:
  total_steps: 100_000
  learning_starts: 5000
  eval_episodes: 5
