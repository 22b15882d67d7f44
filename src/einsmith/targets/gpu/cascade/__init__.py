"""The cascade kernel, which keeps a tile of rows in registers through a chain of products."""
