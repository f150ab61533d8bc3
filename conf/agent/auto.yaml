# @package _global_
# Each `auto` follows from the spaces and the step budget.
agent:
  _target_: rltrain.agents.Auto
  gamma: auto
  lr: auto
  final_lr_fraction: 0.0
  max_grad_norm: null
  polyak: 0.05
  shrink: auto
  hold_steps: auto
  novelty: auto
  # These five are for discrete action dimensions.
  imitation: auto
  gap_gain: 0.5
  explore_start: auto
  explore_middle: auto
  explore_fraction: 0.1
  # These four are for continuous action dimensions.
  pessimistic_fraction: auto
  actor_every_updates: auto
  initial_temperature: 0.01
  entropy_per_action: -1.0
sampler:
  steps_per_collect: 8
network:
  hidden: auto
  activation: auto
  layer_norm: auto
  history: auto
normalizer:
  observations: true
  rewards: true
  clip: 5.0
buffer:
  capacity: auto
  n_step: auto
  hindsight: auto
trainer:
  learning_starts: auto
  updates_per_step: auto
  batch_size: 128
