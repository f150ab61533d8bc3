# @package _global_
env:
  id: Taxi-v4
