"""Replay, composed of a ring that stores steps, a sampler, a view and transforms; and the on-policy rollout."""
