"""Turns a trace into machine code: decompose, lower, fuse, emit C++, build, and plan the calls."""
