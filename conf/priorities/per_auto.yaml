# @package _global_
buffer:
  per:
    alpha: auto
    normalize: batch
