"""TRANSITION: tests/stepping.py imports this name. See tests/saved.py."""
