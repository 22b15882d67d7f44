"""The default search for an order of multiplication. `search.py` drives the others."""
