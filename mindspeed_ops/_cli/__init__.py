"""The commands of `python -m mindspeed_ops`, and the status that they report."""
