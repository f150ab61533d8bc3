# @package _global_
buffer:
  per:
    alpha: 0.4
    normalize: batch
