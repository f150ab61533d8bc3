# @package _global_
defaults:
  - pettingzoo
  - override /agent: dqn
env:
  id: pettingzoo.classic.connect_four.connect_four:raw_env
