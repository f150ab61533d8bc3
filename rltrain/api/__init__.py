"""One run from start to end, whichever command or launcher asked for it."""
