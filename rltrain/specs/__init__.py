"""Specs, and the records that pass between envs, the sampler, replay and agents."""
