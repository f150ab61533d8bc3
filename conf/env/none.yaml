# @package _global_
# For data.source alone.
env:
  id: null
trainer:
  total_steps: 0
