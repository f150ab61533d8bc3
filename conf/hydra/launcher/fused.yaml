# Retired. It runs as the basic launcher, and its key has no effect.
_target_: rltrain.sweeps.fused.FusedLauncher
max_jobs: 32
