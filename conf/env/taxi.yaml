# @package _global_
defaults:
  - override /agent: dqn
env:
  id: Taxi-v4
