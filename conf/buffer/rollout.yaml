_target_: rltrain.RolloutBuffer
gae_lambda: 0.95
epochs: 10
reward_clip: null
