"""Logged episodes: reading them from an `.npz` file or from Minari, checking them, and writing them."""
