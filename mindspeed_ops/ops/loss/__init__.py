"""Cross entropies, log-probabilities and divergences, of given logits and of an LM head, which builds on `gemm`."""
