"""Models the cost of accelerators that exist on paper, and searches for the best mapping."""
