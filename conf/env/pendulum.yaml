# @package _global_
env:
  id: Pendulum-v1
