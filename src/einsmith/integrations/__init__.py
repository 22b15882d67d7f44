"""Hooks that route other libraries' contractions through einsmith."""
