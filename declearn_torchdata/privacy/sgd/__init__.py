"""DP-SGD: `PrivateTrainer`, and the clipped gradient of each sample."""
