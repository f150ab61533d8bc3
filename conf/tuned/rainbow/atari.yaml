# @package _global_
# Hessel et al. (2018). Clipped rewards fit the support as they are.
network:
  hidden: []
normalizer:
  rewards: false
buffer:
  per:
    normalize: batch
agent:
  head_hidden: 512
  lr: 6.25e-5
  final_lr_fraction: 1.0
  adam_epsilon: 1.5e-4
  target_every_updates: 2000
  epsilon_start: 0.0
  epsilon_final: 0.0
trainer:
  learning_starts: 20_000
  updates_per_step: 0.25
  batch_size: 32
