"""Cuts the kernels' C and C++ down to what one export runs, keeping it fit to read.

`syntax.py` reads the source, `folding.py` drops the branches that are never taken, `linking.py`
keeps one copy of each declaration that is still reached, and `layout.py` prints the rest.

The comments, the macros and the tests of the compiler's target must all stay. A compiler's parser
loses them, and tree-sitter's grammars fail on macros such as `UNROLL for`.
"""
