# @package _global_
env:
  _target_: rltrain.envs.pettingzoo.PettingZooEnvs
  id: null
trainer:
  eval_episodes: 100
