# @package _global_
defaults:
  - override /agent: dqn
env:
  id: MountainCar-v0
