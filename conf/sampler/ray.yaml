mode: ray
# Of each env, in one message to the learner.
steps_per_collect: 32
# null starts a Ray on this machine.
address: null
cpus_per_actor: 1
weights_every_updates: 20
rounds_ahead: 2
exploration_spread: 0
