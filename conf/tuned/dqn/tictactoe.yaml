# @package _global_
sampler:
  num_envs: 16
network:
  hidden: [128, 128]
buffer:
  capacity: 220_000
agent:
  gamma: 0.95
  huber: false
  lr: 3.0e-3
  final_lr_fraction: 0.02
  target_every_updates: 100
  # Every line of play must be learned, not just the best one.
  epsilon_final: 0.7
trainer:
  total_steps: 220_000
  updates_per_step: 0.0625
  batch_size: 128
  eval_every: 55_000
  log_every: 5000
