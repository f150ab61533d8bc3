# @package _global_
env:
  id: HalfCheetah-v5
trainer:
  total_steps: 1_000_000
