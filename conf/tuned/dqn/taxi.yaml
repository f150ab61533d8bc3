# @package _global_
sampler:
  num_envs: 16
# No hidden layer: over one-hot states, the network is a table.
network:
  hidden: []
buffer:
  capacity: 100_000
  per:
    normalize: batch
agent:
  gamma: 0.95
  dueling: false
  huber: false
  lr: 0.1
  final_lr_fraction: 0.02
  target_every_updates: 10
  epsilon_final: 0.3
  exploration_fraction: 0.3
trainer:
  total_steps: 80_000
  updates_per_step: 0.0625
  batch_size: 128
  eval_every: 20_000
  eval_episodes: 100
  eval_envs: 20
