"""Brings what earlier releases stored up to the present format, so that every reader knows only that one.

Each stored file carries the number of its format, and the function that reads it passes it through here.
"""

FORMAT = 3
