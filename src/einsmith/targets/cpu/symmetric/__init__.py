"""The symmetric kernel, which computes half of a product of a tensor with itself."""
