"""The host implementation of CANN. Only its generator is Python."""
