"""Turns a trace into C99 that stands alone, with the native compiler's lowering and fusion."""
