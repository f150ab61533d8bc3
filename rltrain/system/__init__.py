"""All that differs by operating system: files, locks, processes, signals, quoting, memory and cores."""
