"""The loop, and the protocols through which it collects and learns."""
