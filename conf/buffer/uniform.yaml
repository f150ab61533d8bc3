_target_: rltrain.ReplayBuffer
capacity: 1_000_000
n_step: 1
reward_clip: null
hindsight: null
