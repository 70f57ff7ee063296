"""Pretrained encoders, which turn an image or a text into a vector."""
