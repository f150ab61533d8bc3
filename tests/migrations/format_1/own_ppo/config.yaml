seed: 0
device: cpu
env:
  _target_: rltrain.envs.builders.GymEnvs
  id: toys:Match
  kwargs: {}
  max_episode_steps: null
  frame_stack: 1
  vectorized: false
  action_bounds: null
  wrappers: []
sampler:
  _target_: rltrain.sampling.sampler.DirectSampler.from_settings
  num_envs: 2
  steps_per_collect: 20
  num_workers: null
  env_timeout_seconds: 300.0
  max_restarts: 0
  max_fault_rate: 0.05
  mode: inline
  hook:
    _target_: rltrain.sampling.hooks.StepsHook
network:
  _target_: rltrain.networks.encoders.Encoder
  hidden:
  - 16
  activation: null
  layer_norm: null
normalizer:
  _target_: rltrain.networks.normalizer.Normalizer
  observations: true
  signed_log: false
  rewards: true
  clip: 10.0
trainer:
  _target_: rltrain.training.TrainerSettings
  total_steps: 240
  schedule_steps: 240
  learning_starts: null
  updates_per_step: null
  batch_size: 16
  eval_every: 120
  eval_episodes: 2
  eval_envs: 5
  eval_max_steps: 10000
  eval_video: false
  opponent: self
  eval_opponent: random
  timeout_reward: -1.0
  stop_at_return: null
  log_every: 40
  checkpoint_every: auto
  init_from: null
  threads: 1
  compile: false
  bf16: false
  tf32: false
  overlap: true
  replay_on: auto
logger:
  _target_: rltrain.runs.loggers.NoLogger
buffer:
  _target_: rltrain.replay.rollout.RolloutBuffer
  gae_lambda: 0.95
  epochs: 2
  reward_clip: null
agent:
  _target_: released.Optimist
  gamma: 0.99
  lr: 0.0003
  final_lr_fraction: 0.1
  max_grad_norm: 0.5
  clip_range: 0.2
  value_weight: 0.5
  entropy_weight: 0.0
  initial_std: 0.6
