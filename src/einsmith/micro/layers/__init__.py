"""A graph of integer operators to a kernel for each layer, and a place for each tensor."""
