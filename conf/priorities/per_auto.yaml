# @package _global_
buffer:
  per:
    alpha: 0.5
    normalize: batch
