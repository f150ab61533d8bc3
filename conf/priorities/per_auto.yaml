# @package _global_
buffer:
  per:
    alpha: auto
    relative_floor: auto
    normalize: batch
