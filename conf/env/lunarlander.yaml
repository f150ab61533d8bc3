# @package _global_
env:
  id: LunarLander-v3
