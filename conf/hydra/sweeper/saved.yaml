# For `rltrain resume`.
_target_: rltrain.SavedJobs
overrides: []
keeps_launcher: true
