mode: threads
