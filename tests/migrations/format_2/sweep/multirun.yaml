hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${hydra:runtime.choices.env}_${unique:}
  sweep:
    dir: sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: rltrain
    header: ''
    footer: ''
    template: "Trains a reinforcement-learning agent. With no arguments, DQN solves\
      \ CartPole.\n  rltrain env.id=my_env:MyEnv                    learn your env,\
      \ with no tuning\n  rltrain env=pendulum agent=sac agent.lr=1e-3   pick presets;\
      \ set any key\n  rltrain -m buffer.per.alpha=0,0.6 seed=0,1,2   sweep\n  rltrain\
      \ resume DIR [trainer.total_steps=2e6]   go on with a run or a sweep\n  rltrain\
      \ report DIR                             rank settings over seeds\n  rltrain\
      \ eval RUN [--best] [--video F.gif]      score a saved policy\n  rltrain export\
      \ RUN --output F.onnx             one file that acts\n  rltrain agent=iql data.source=logs.npz\
      \         learn from logs, with no env\n  rltrain record RUN --episodes N --output\
      \ DIR   write a Minari data set\n  rltrain --cfg job                       \
      \       list every key and its value\n\nenv      cartpole acrobot mountaincar\
      \ lunarlander taxi pendulum\n         lunarlander_continuous tictactoe connect_four\
      \ weiss none;\n         with env.id=...: gym mujoco minatar atari pettingzoo\n\
      agent    auto ppo bc iql (any), dqn rainbow iqn (discrete), sac td3 crossq\n\
      buffer   per uniform lap          sampler  inline threads processes ray\nnetwork\
      \  auto mlp minatar nature impala\noptimizer  adam adamw rmsprop sgd     logger\
      \  tensorboard mlflow wandb none\ntuned    settings for the agent and env, if\
      \ any; tuned=none turns them off\nWith -m: hydra/launcher=joblib|ray|submitit_slurm\
      \ hydra/sweeper=optuna\nOften set: seed, trainer.total_steps, sampler.num_envs,\
      \ network.hidden=[64].\nYour class, from this folder: network._target_=nets.Mine\
      \ (or agent, logger).\nCurves: tensorboard --logdir outputs       Also: --version,\
      \ --hydra-help"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=sweep
    - hydra.mode=MULTIRUN
    task:
    - env=gym
    - network.hidden=[16]
    - trainer.batch_size=16
    - trainer.eval_every=80
    - trainer.eval_episodes=2
    - trainer.log_every=40
    - logger=none
    - env.id=released_2:Heater
    - trainer.total_steps=240
    - trainer.learning_starts=40
    - trainer.updates_per_step=0.25
    - buffer.capacity=200
    - seed=0,1,2
  job:
    name: train
    chdir: null
    override_dirname: buffer.capacity=200,env.id=released_2:Heater,env=gym,logger=none,network.hidden=[16],seed=0,1,2,trainer.batch_size=16,trainer.eval_episodes=2,trainer.eval_every=80,trainer.learning_starts=40,trainer.log_every=40,trainer.total_steps=240,trainer.updates_per_step=0.25
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /tmp/plant
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: rltrain.conf
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      env: gym
      agent: auto
      buffer: per
      logger: none
      optimizer: adam
      network: auto
      sampler: inline
      tuned: auto/gym
      budget: auto
      priorities: per_auto
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: rltrain
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
device: auto
env:
  _target_: rltrain.GymEnvs
  id: released_2:Heater
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  frame_stack: 1
  vectorized: false
  action_bounds: null
  eval_kwargs: {}
  index_kwarg: null
  drop_keys: []
  score: inner
sampler:
  _target_: rltrain.DirectSampler.from_settings
  num_envs: 1
  steps_per_collect: 8
  num_workers: null
  env_timeout_seconds: 300
  max_restarts: 0
  max_fault_rate: 0.05
  hook:
    _target_: rltrain.StepsHook
  mode: inline
data:
  _target_: rltrain.DataSettings
  source: null
  updates: null
  share: null
network:
  _target_: rltrain.Encoder
  hidden:
  - 16
  activation: auto
  layer_norm: auto
  memory: null
optimizer:
  _target_: torch.optim.Adam
  weight_decay: null
  spare_biases_and_norms: false
  schedule: linear
  warmup_updates: 0
  betas: null
  eps: null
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
  schedule_steps: null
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
  compile: auto
  bf16: false
  tf32: false
  overlap: true
  replay_on: auto
logger:
  _target_: rltrain.NoLogger
buffer:
  _target_: rltrain.ReplayBuffer
  capacity: 200
  n_step: auto
  reward_clip: null
  hindsight: auto
  priority:
    _target_: null
  per:
    _target_: rltrain.PerConfig
    alpha: auto
    beta_0: 0.4
    beta_final: 1.0
    n_opts_final: null
    normalize: batch
    epsilon: 1.0e-06
agent:
  _target_: rltrain.agents.Auto
  gamma: auto
  lr: auto
  final_lr_fraction: 0.0
  max_grad_norm: null
  polyak: 0.05
  shrink: auto
  hold_steps: auto
  imitation: auto
  gap_gain: 0.5
  explore_start: auto
  explore_middle: auto
  explore_fraction: 0.1
  pessimistic_fraction: auto
  actor_every_updates: auto
  initial_temperature: 0.01
  entropy_per_action: -1.0
