# @package _global_
defaults:
  - override /agent: dqn
env:
  id: Acrobot-v1
