from ...ops.linear_attention.convolution import causal_conv1d

__all__ = ["causal_conv1d"]
