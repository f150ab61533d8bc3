"""Runs a pure function: eagerly, traced, or compiled. All private torch APIs stay in this folder."""
