# @package _global_
defaults:
  - override /agent: dqn
env:
  id: CartPole-v1
trainer:
  stop_at_return: 475
