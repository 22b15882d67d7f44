"""Cuts the kernel library's C down to what one export runs, keeping it fit to read.

`syntax.py` reads the C, `folding.py` drops the branches that are never taken, `linking.py` keeps
one copy of each declaration that is still reached, and `layout.py` prints the rest. A C parser
would lose the comments, the macros and the tests of the compiler's target, which must all stay.
"""
