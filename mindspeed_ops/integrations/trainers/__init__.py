"""Patches the models of a program that knows nothing of us, and says at its end what has run."""
