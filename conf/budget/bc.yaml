# @package _global_
trainer:
  total_steps: 0
