# @package _global_
sampler:
  num_envs: 16
buffer:
  capacity: 200_000
  per:
    normalize: batch
agent:
  head_hidden: 64
  lr: 1.0e-3
  adam_epsilon: 1.5e-4
  target_every_updates: 250
trainer:
  learning_starts: 5000
  updates_per_step: 0.0625
  batch_size: 128
