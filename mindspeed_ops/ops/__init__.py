"""The operators: signatures, each family's table of tensors, and the way from a call to its kernels."""
