# @package _global_
env:
  id: CartPole-v1
trainer:
  stop_at_return: 475
