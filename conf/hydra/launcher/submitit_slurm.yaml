_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher
submitit_folder: ${hydra.sweep.dir}/.submitit/%j
name: rltrain
# A job saves 120 s before its time is up, and is queued again up to 100 times.
timeout_min: 240
signal_delay_s: 120
max_num_timeout: 100
cpus_per_task: 2
mem_gb: 8
gpus_per_node: null
partition: null
account: null
qos: null
constraint: null
gres: null
setup: null
array_parallelism: 256
additional_parameters: {}
