"""Using what a run has learned: its policy, and evaluation."""
