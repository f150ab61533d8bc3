# @package _global_
defaults:
  - pettingzoo
env:
  id: pettingzoo.classic.tictactoe.tictactoe:raw_env
trainer:
  eval_opponent: minimax
