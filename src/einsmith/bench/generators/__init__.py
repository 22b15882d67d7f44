"""Each module draws the problems of one suite from a seed."""
