seed: 0
device: cpu
env:
  _target_: rltrain.GymEnvs
  id: released_2:Heater
  kwargs:
    actions: continuous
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
  steps_per_collect: 1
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
  _target_: released_2.Squashed
  hidden:
  - 16
optimizer:
  _target_: torch.optim.Adam
  weight_decay: null
  spare_biases_and_norms: false
  schedule: linear
  warmup_updates: 0
normalizer:
  _target_: rltrain.Normalizer
  observations: false
  signed_log: false
  rewards: false
  clip: 10.0
  unit_free: false
trainer:
  _target_: rltrain.TrainerSettings
  total_steps: 240
  schedule_steps: 240
  learning_starts: 40
  updates_per_step: 0.25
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
  n_step: 1
  reward_clip: null
agent:
  _target_: rltrain.agents.TD3
  gamma: 0.99
  lr: 0.0003
  final_lr_fraction: 1.0
  max_grad_norm: null
  huber: false
  critic_hidden: null
  actor_every_updates: 2
  target_rate: 0.005
  exploration_noise: 0.1
  target_noise: 0.2
  target_noise_clip: 0.5
