# @package _global_
env:
  _target_: rltrain.MinAtarEnvs
  id: MinAtar/Breakout-v1
trainer:
  total_steps: 1_000_000
  eval_every: 100_000
  log_every: 5000
