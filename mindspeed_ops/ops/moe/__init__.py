"""Mixtures of experts: routers, the sort of the tokens, and the experts of a few tokens."""
