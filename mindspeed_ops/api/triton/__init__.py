"""`triton` is only a name that callers use: the kernels behind it are AscendC."""
