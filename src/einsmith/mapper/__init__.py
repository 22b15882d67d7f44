"""Implements `einsmith.map`, from what users give, through the search, to what they read."""
