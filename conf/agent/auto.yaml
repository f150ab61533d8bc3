# @package _global_
agent:
  _target_: rltrain.agents.Auto
  gamma: 0.99
  lr: 1.0e-3
  final_lr_fraction: 0.02
  max_grad_norm: null
  polyak: 0.02
  explore_start: 1.0
  explore_final: 0.05
  explore_fraction: 0.2
  hold_steps: 32
  actor_every_updates: 2
  initial_temperature: 0.01
  entropy_per_action: -1.0
sampler:
  steps_per_collect: 8
network:
  hidden: [128, 128]
  layer_norm: true
normalizer:
  observations: true
  rewards: true
  unit_free: true
  clip: 5.0
buffer:
  n_step: auto
trainer:
  # These follow from the spaces and the step budget.
  learning_starts: auto
  updates_per_step: auto
  batch_size: 128
