# @package _global_
buffer:
  per:
    normalize: batch
agent:
  lr: 1.0e-4
  final_lr_fraction: 1.0
  adam_epsilon: 1.5e-4
  target_every_updates: 2000
  epsilon_final: 0.01
  exploration_fraction: 0.1
trainer:
  learning_starts: 20_000
  updates_per_step: 0.25
  batch_size: 32
