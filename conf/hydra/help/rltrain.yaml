app_name: rltrain
header: ""
footer: ""
template: |-
  Trains a reinforcement-learning agent. With no arguments, DQN solves CartPole.
    rltrain env.id=my_env:MyEnv                    learn your env, with no tuning
    rltrain env=pendulum agent=sac agent.lr=1e-3   pick presets; set any key
    rltrain -m buffer.per.alpha=0,0.6 seed=0,1,2   sweep
    rltrain resume DIR [KEY=VALUE] [--finish]      go on, extend or wind down
    rltrain report DIR                             rank settings over seeds
    rltrain eval RUN [--best] [--html F.html]      score a saved policy
    rltrain export RUN --output F.onnx|F.c         a file that acts by itself
    rltrain agent=iql data.source=logs.csv         learn from logs, with no env
    rltrain record RUN --episodes N --output DIR   write a data set, or F.csv
    rltrain --cfg job                              list every key and its value

  env      cartpole acrobot mountaincar lunarlander taxi pendulum
           lunarlander_continuous tictactoe connect_four weiss none;
           with env.id=...: gym mujoco minatar atari pettingzoo
  agent    auto ppo bc iql (any), dqn rainbow iqn (discrete), sac td3 crossq
  buffer   per uniform lap          sampler  inline threads processes ray
  network  auto mlp minatar nature impala
  optimizer  adam adamw rmsprop sgd     logger  tensorboard mlflow wandb none
  tuned    settings for the agent and env, if any; tuned=none turns them off
  With -m: hydra/launcher=joblib|ray|submitit_slurm hydra/sweeper=optuna
  Often set: trainer.total_steps=auto trainer.max_time=30m +limits.KEY.per_step=X
  Your class, from this folder: network._target_=nets.Mine (or agent, logger).
  Curves: tensorboard --logdir outputs       Also: --version, --hydra-help
