"""Arrays in and out, plans and their cache, loaded kernels, and threads."""
