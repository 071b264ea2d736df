"""The host counterpart of CANN's op_build."""
