"""A module that an env imports and keeps its state in."""

level = 0
imported_late = 0
computed_1 = 0


def advance():
    global level
    level += 1
