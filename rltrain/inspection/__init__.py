"""Looks into users' objects and code.

`walker.py` says what any value leads to. `digests.py`, `script.py`, `rollback.py` and `guards.py` are its four uses.
`source.py` reads modules' files without importing them.
"""
