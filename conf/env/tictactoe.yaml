# @package _global_
defaults:
  - pettingzoo
  - override /agent: dqn
env:
  id: pettingzoo.classic.tictactoe.tictactoe:raw_env
trainer:
  eval_opponent: minimax
