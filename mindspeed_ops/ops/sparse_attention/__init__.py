"""Attention over chosen keys, and the scores that choose them. It builds on `attention`."""
