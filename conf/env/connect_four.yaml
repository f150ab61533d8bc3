# @package _global_
defaults:
  - pettingzoo
env:
  id: pettingzoo.classic.connect_four.connect_four:raw_env
