"""Mixing residual streams: hyper-connections, and attention over residuals."""
