# @package _global_
sampler:
  num_envs: 32
network:
  kind: mlp
  hidden: [256, 128]
buffer:
  capacity: 200_000
  n_step: 2
agent:
  gamma: 0.95
  dueling: true
  lr: 1.0e-3
  final_lr_fraction: 0.02
  target_every_updates: 100
  epsilon_final: 0.2
trainer:
  total_steps: 700_000
  updates_per_step: 0.03125
  batch_size: 256
  eval_every: 100_000
  eval_envs: 20
  log_every: 5000
