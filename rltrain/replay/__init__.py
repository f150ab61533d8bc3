"""Replay: columns, the ring, n-step windows and priorities; and the on-policy rollout."""
