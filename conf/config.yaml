defaults:
  - _self_
  - sampler: inline
  - network: auto
  - optimizer: adam
  - logger: tensorboard
  - buffer: per
  # An env's file may name another agent, and the command line wins over both.
  - agent: auto
  - env: cartpole
  # An agent's own priority exponent. In the agent's file it would leak into the other buffers.
  - optional priorities: ${buffer}_${agent}
  # An offline agent's. In the agent's file, an env's own budget would replace it.
  - optional budget: ${agent}
  - optional tuned: ${agent}/${env}
  - override hydra/help: rltrain
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
device: auto

env:
  _target_: rltrain.GymEnvs
  id: null
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  frame_stack: 1
  vectorized: false
  action_bounds: null
  max_action_change: null
  eval_kwargs: {}
  index_kwarg: null
  drop_keys: []
  score: inner

sampler:
  _target_: rltrain.DirectSampler.from_settings
  num_envs: 1
  steps_per_collect: 1
  num_workers: null
  env_timeout_seconds: 300
  max_restarts: 0
  max_fault_rate: 0.05
  hook:
    _target_: rltrain.StepsHook

data:
  _target_: rltrain.DataSettings
  source: null
  updates: null
  share: null
  clip_actions: false
  # These seven are for CSV and Parquet files.
  observations: null
  actions: null
  reward: null
  time: null
  episode: null
  terminal: null
  missing: null

# As in +limits.KEY.per_step=0.02, or +limits.KEY.per_episode=25, for any number in `info`.
limits: {}

network:
  _target_: rltrain.Encoder
  hidden: null
  activation: null
  layer_norm: null
  memory: null
  history: null

# The learning rate is agent.lr. A key that is null keeps the agent's default, or else torch's.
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

trainer:
  _target_: rltrain.TrainerSettings
  # All lengths and periods are in env steps, summed over envs. With total_steps at 0, they are in updates.
  total_steps: 100_000
  max_time: null
  schedule_steps: null
  schedule_ends: null
  learning_starts: 1000
  updates_per_step: 1.0
  batch_size: 256
  eval_every: 10_000
  eval_episodes: 10
  eval_envs: 5
  eval_max_steps: null
  eval_stochastic: false
  eval_video: false
  verdict_steps: null
  # These three are for two-player games.
  opponent: self
  eval_opponent: random
  timeout_reward: -1.0
  stop_at_return: null
  log_every: 1000
  checkpoint_every: auto
  init_from: null
  threads: 1
  compile: auto
  bf16: false
  overlap: auto
  # These two are for a GPU.
  tf32: false
  replay_on: auto

hydra:
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${hydra:runtime.choices.env}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep_${unique:}
