"""The block-sparse kernel, which runs a table of products of blocks."""
