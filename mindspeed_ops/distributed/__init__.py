"""What the operators need of `torch.distributed` to work on a rank's share."""
