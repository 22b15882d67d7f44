"""The kernel for max pooling and batch norm, whose shapes are its arguments."""
