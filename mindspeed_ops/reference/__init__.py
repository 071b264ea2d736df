"""Each operator in plain PyTorch, with the same signature. It runs when a call has no kernel."""
