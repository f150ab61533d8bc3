"""Encoders and heads, and the wrapper that calls a module as a pure function."""
