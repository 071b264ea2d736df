"""The operators: signatures, argument checks and gradients."""
