"""Cross entropies, of given logits and of an LM head. The latter builds on `gemm`."""
