"""Fuses reductions that depend on each other, as in a softmax, into one loop over tiles."""
