# @package _global_
env:
  id: null
