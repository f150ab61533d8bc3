seed: 0
device: cpu
env:
  _target_: rltrain.GymEnvs
  id: released_2:Heater
  kwargs:
    actions: mixed
  max_episode_steps: null
  frame_stack: 1
  vectorized: false
  action_bounds: null
  eval_kwargs: {}
  index_kwarg: null
  drop_keys: []
  score: inner
  wrappers: []
sampler:
  _target_: rltrain.DirectSampler.from_settings
  num_envs: 1
  steps_per_collect: 8
  num_workers: null
  env_timeout_seconds: 300.0
  max_restarts: 0
  max_fault_rate: 0.05
  mode: inline
  hook:
    _target_: rltrain.StepsHook
data:
  _target_: rltrain.DataSettings
  source: null
  updates: null
  share: null
network:
  _target_: rltrain.Encoder
  hidden:
  - 16
  activation: null
  layer_norm: true
optimizer:
  _target_: torch.optim.Adam
  weight_decay: null
  spare_biases_and_norms: false
  schedule: linear
  warmup_updates: 0
normalizer:
  _target_: rltrain.Normalizer
  observations: true
  signed_log: false
  rewards: true
  clip: 5.0
  unit_free: true
trainer:
  _target_: rltrain.TrainerSettings
  total_steps: 240
  schedule_steps: 240
  learning_starts: 40
  updates_per_step: 1.0
  batch_size: 16
  eval_every: 80
  eval_episodes: 2
  eval_envs: 5
  eval_max_steps: 10000
  eval_stochastic: false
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
  _target_: rltrain.NoLogger
buffer:
  _target_: rltrain.ReplayBuffer
  capacity: 200
  n_step: 2
  reward_clip: null
  per:
    _target_: rltrain.PerConfig
    alpha: 0.5
    beta_0: 0.4
    beta_final: 1.0
    n_opts_final: 200
    normalize: batch
    epsilon: 1.0e-06
agent:
  _target_: rltrain.agents.Auto
  gamma: 0.99
  lr: 0.02
  final_lr_fraction: 0.0
  max_grad_norm: null
  polyak: 0.05
  shrink: 0.3
  hold_steps: 32
  imitation: 0.0
  gap_gain: 0.5
  explore_start: 1.0
  explore_middle: 0.05
  explore_fraction: 0.1
  pessimistic_fraction: 0.0
  actor_every_updates: 2
  initial_temperature: 0.01
  entropy_per_action: -1.0
  follows_time_limit: true
