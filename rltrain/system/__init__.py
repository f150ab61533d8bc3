"""All that differs by operating system: files, locks, signals, memory and cores."""
