"""Matrix products: 16-bit and FP8, plain and grouped."""
