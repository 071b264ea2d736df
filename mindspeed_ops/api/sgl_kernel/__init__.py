"""Import paths of SGLang's kernels."""
