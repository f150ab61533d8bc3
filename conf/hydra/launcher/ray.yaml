_target_: rltrain.RayLauncher
# null starts a Ray on this machine.
address: null
# What each job reserves.
num_cpus: 1
num_gpus: 0
memory_gb: 0
resources: {}
# How often a job is resumed after its worker or node has died.
max_retries: 3
