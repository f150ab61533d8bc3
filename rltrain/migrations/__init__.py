"""Brings what was written for an earlier release up to date."""
