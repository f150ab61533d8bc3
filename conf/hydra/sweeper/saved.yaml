# For `rltrain resume`.
_target_: rltrain.sweeps.saved_jobs.SavedJobs
overrides: []
keeps_launcher: true
