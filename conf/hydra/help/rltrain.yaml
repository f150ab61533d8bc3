app_name: rltrain
header: ""
footer: ""
template: |-
  Trains a reinforcement-learning agent. With no arguments, DQN solves CartPole.

    rltrain env=pendulum agent=sac                 pick presets
    rltrain env.id=my_env:MyEnv agent.lr=3e-4      use your own env; set any key
    rltrain -m buffer.per.alpha=0,0.6 seed=0,1,2   sweep
    rltrain resume DIR [trainer.total_steps=2e6]   continue or extend a run
    rltrain eval DIR [--best] [--episodes N]       score a saved policy
    rltrain --cfg job                              list every key and its value

  env      cartpole acrobot mountaincar lunarlander taxi pendulum
           lunarlander_continuous; with env.id=...: gym mujoco minatar atari
  agent    dqn rainbow iqn (discrete), sac td3 crossq (continuous), ppo (both)
  buffer   per uniform lap          sampler  inline threads processes
  network  auto mlp minatar nature impala     logger  tensorboard none
  tuned    settings for the agent and env, if any; tuned=none turns them off

  Often set: seed, trainer.total_steps, sampler.num_envs, network.hidden=[64],
  buffer.n_step, hydra.run.dir. For a class of your own, from a file in this
  folder: network._target_=nets.MyEncoder (also agent, logger, sampler.hook).

  Runs go to outputs/. See them with: tensorboard --logdir outputs
  Hydra's own flags: rltrain --hydra-help
