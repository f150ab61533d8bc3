# @package _global_
defaults:
  - override /agent: dqn
env:
  _target_: rltrain.AtariEnvs
  id: ALE/Pong-v5
  frame_stack: 4
  kwargs:
    repeat_action_probability: 0.25
sampler:
  num_envs: 8
buffer:
  reward_clip: 1.0
trainer:
  total_steps: 10_000_000
  eval_every: 250_000
  eval_max_steps: 27_000
  log_every: 10_000
