"""What every agent is built from and run by: its base class, losses, optimizers, the model and the actor."""
