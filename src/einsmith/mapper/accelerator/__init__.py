"""Accelerators that exist on paper: their cost model, and the search for the best mapping."""
