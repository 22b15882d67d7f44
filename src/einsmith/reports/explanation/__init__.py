"""Says what a plan will do, and why: the text and data behind `explain` and `einsum_path`."""
