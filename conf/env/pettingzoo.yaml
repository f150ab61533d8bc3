# @package _global_
env:
  _target_: rltrain.PettingZooEnvs
  id: null
trainer:
  eval_episodes: 100
