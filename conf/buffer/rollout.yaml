_target_: rltrain.replay.rollout.RolloutBuffer
gae_lambda: 0.95
epochs: 10
reward_clip: null
