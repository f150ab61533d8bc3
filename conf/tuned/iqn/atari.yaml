# @package _global_
# Beyond the Rainbow (Clark et al. 2024).
sampler:
  num_envs: 64
network:
  kind: impala
  hidden: []
  width: 2
  spectral_norm: true
buffer:
  per:
    normalize: batch
agent:
  munchausen: true
  noisy: true
  head_hidden: 512
  gamma: 0.997
  lr: 1.0e-4
  final_lr_fraction: 1.0
  adam_epsilon: 1.95e-5
  target_every_updates: 500
  epsilon_final: 0.01
  exploration_fraction: 0.04
trainer:
  total_steps: 50_000_000
  learning_starts: 200_000
  updates_per_step: 0.015625
  batch_size: 256
