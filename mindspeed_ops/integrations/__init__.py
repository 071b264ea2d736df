"""Puts our operators into other libraries' models."""
