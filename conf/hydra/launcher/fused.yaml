_target_: rltrain.sweeps.fused.FusedLauncher
# The most jobs in one stack.
max_jobs: 32
