_target_: hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher
n_jobs: -1
# After a few quick jobs, joblib would hand out the rest in bundles.
batch_size: 1
verbose: 0
