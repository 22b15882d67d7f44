"""From a graph to loops over real numbers, and from those to integers."""
