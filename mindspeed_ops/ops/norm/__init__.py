"""Norms over the last dimension."""
