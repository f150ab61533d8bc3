"""Loggers, and what the terminal shows."""
