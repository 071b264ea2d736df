"""What every operator is made of: its table of tensors, its checks, and the way from a call to a kernel."""
