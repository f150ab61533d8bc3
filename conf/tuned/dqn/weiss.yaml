# @package _global_
sampler:
  num_envs: 64
network:
  hidden: [128, 128]
  layer_norm: true
buffer:
  capacity: 500_000
  per:
    normalize: batch
  n_step: 10
agent:
  gamma: 0.997
  dueling: true
  lr: 1.0e-3
  final_lr_fraction: 0.02
  target_every_updates: 100
  epsilon_final: 0.05
  exploration_fraction: 0.05
trainer:
  total_steps: 2_000_000
  learning_starts: 20_000
  updates_per_step: 0.0078125
  batch_size: 256
  eval_every: 500_000
  log_every: 20_000
  compile: true
